"""Answers to a graph under KernelBench's protocol, which loads no weights and counts on equal seeds.

An answer to a task's text copies the reference's constructor, and so draws the same weights. An answer to a graph has
never seen that constructor. So it is judged with a fixed ending that runs it, and that touches nothing but the weights.
"""

from kernelloop.graph import Graph
from kernelloop.graph.canonical import canonical, numbered
from kernelloop.graph.types import weight_path
from kernelloop.tasks import Task

_ENDING = """

# Added by kernelloop, and not the model's text: the weights that the reference draws from the same seed.
_task = {{"__name__": "task"}}
exec({source!r}, _task)
_own_init = ModelNew.__init__


def _seeded_init(self, *args, **kwargs):
    from operator import attrgetter

    reference = _task["Model"](*args, **kwargs)
    _own_init(self, *args, **kwargs)
    for name, path in {paths!r}.items():
        getattr(self, name).data.copy_(attrgetter(path)(reference).data)


ModelNew.__init__ = _seeded_init
"""


def with_seeded_weights(answer: str, task: Task, graph: Graph | None) -> str:
    """`answer` as it is, if it has no code or its graph reads no weight."""
    if not answer or graph is None or not (shown := canonical(graph).weights):
        return answer
    paths = {numbered(place): weight_path(name) for place, name in enumerate(graph.weights)}
    return answer.rstrip("\n") + "\n" + _ENDING.format(source=task.source, paths={name: paths[name] for name in shown})
