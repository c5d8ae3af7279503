"""Checks that each task's graph, run in PyTorch, gives the task's own outputs and updates.

    python scripts/check_graphs.py path/to/KernelBench --levels 1,2,3

It uses a GPU if there is one. The tasks run in this process, outside the jail, so give it only tasks that you trust.
"""

import time
from collections import Counter
from contextlib import chdir
from tempfile import TemporaryDirectory
from typing import Annotated

import torch
import typer

from kernelloop import Judge, Settings, Task, UserError
from kernelloop.cli.common import parse_levels, run_main
from kernelloop.graph import Graph, find_repeats
from kernelloop.graph.run import run_graph
from kernelloop.sandbox.record import source
from kernelloop.sandbox.record.stand_in import Redirect
from kernelloop.sandbox.record.tensors import chunks, leaves, map_tensors, named_inputs, output_leaves, weights_of
from kernelloop.tasks.suite import load_suite


def difference(task: Task, graph: Graph, device: str = "cpu", training: bool = False, autograd: bool = False) -> str:
    """What the graph gets wrong on one draw, or nothing.

    It calls the reference's own ops, so no tolerance is due, but for rounding where `autograd`'s are decomposed.
    """
    # Loading a task may write its text to the current folder.
    with (
        TemporaryDirectory() as folder,
        chdir(folder),
        torch.device(device),
        Redirect(device),
        torch.set_grad_enabled(autograd),
    ):
        source.seed_all(0)
        module = source.load("task", task.source)
        model = module.Model(*module.get_init_inputs()).to(device).train(training)
        inputs = map_tensors(lambda tensor: tensor.to(device), list(module.get_inputs()))
        weights = {name: weight.tensor for name, weight in weights_of(model).items()}
        given = weights | named_inputs(inputs)
        before = {name: _checksum(tensor) for name, tensor in given.items()}
        source.seed_all(1)
        got = run_graph(graph, leaves(inputs), weights)
        if changed := [name for name, tensor in given.items() if _checksum(tensor) != before[name]]:
            return f"running the graph changes {changed[0]}"
        # An output may be a view of an input, which the reference is about to change.
        outputs = [tensor.clone() if got.updates else tensor for tensor in got.outputs]
        source.seed_all(1)
        wanted = output_leaves(model(*inputs))
    if len(outputs) != len(wanted):
        return f"it has {len(outputs)} outputs, and the task {len(wanted)}"
    if missed := [name for name in given if name not in got.updates and _checksum(given[name]) != before[name]]:
        return f"it misses the update of {missed[0]}"
    pairs = {f"output {place}": pair for place, pair in enumerate(zip(outputs, wanted, strict=True))}
    pairs |= {f"the update of {name}": (tensor, given[name]) for name, tensor in got.updates.items()}
    return next((f"{what} differs" for what, pair in pairs.items() if not _same(*pair, 1e-5 if autograd else 0)), "")


def _checksum(tensor: torch.Tensor) -> list[int]:
    parts = (part.detach().reshape(-1).contiguous().view(torch.uint8) for (part,) in chunks(tensor))
    return [int((part * (torch.arange(len(part), device=part.device) % 251 + 1)).sum()) for part in parts]


def _same(got: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> bool:
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return False
    if tolerance:
        return torch.allclose(got, wanted, tolerance, tolerance, equal_nan=True)
    return all(bool(((a == b) | (a != a) & (b != b)).all()) for a, b in chunks(got, wanted))


def main(
    suite: Annotated[str, typer.Argument(help="A folder of tasks, or whatever else `kernelloop eval --suite` takes.")],
    levels: Annotated[str, typer.Option(help="KernelBench levels, such as 1,2.")] = "",
    limit: Annotated[int | None, typer.Option(help="Check only this many tasks.")] = None,
    max_elements: Annotated[int | None, typer.Option(help="Leave out tasks with a larger tensor.")] = None,
) -> None:
    """Check that each task's graph, run in PyTorch, gives its outputs and updates. Tasks run outside the jail."""
    tasks = load_suite(suite, levels=parse_levels(levels), limit=limit)
    device, counts, start = "cuda" if torch.cuda.is_available() else "cpu", Counter[str](), time.monotonic()
    torch.backends.cudnn.deterministic = True
    with Judge(Settings(device="cpu")) as judge:
        for task, graph in zip(tasks, judge.graph_many(tasks), strict=True):
            try:
                graph = graph or judge.graph(task)  # Asking again gives the reason.
                if max_elements and judge.trace(task).largest() > max_elements:
                    raise UserError("it is too large")
                detail = difference(task, graph, device)
                result = "differs" if detail else "same"
            except (UserError, RuntimeError) as error:
                result, detail = "not run", str(error).partition("\n")[0]
            counts[result] += 1
            loops = [f"{each.rounds} x {each.length}" for each in find_repeats(graph)] if graph else []
            size = f"{len(graph.nodes)} nodes, repeats [{', '.join(loops[:3])}]" if graph else "no graph"
            print(f"{result:8}{task.name}: {size} {detail}", flush=True)
    summary = ", ".join(f"{count} {result}" for result, count in counts.most_common())
    print(f"{len(tasks)} tasks on {device} in {time.monotonic() - start:.0f} s: {summary}")
    raise typer.Exit(1 if counts["differs"] else 0)


if __name__ == "__main__":
    run_main(lambda: typer.run(main))
