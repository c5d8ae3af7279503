"""Times the looped reference answers on a GPU, against copy bandwidth, PyTorch, and the same kernel launched in parts.

    python scripts/bench_decoder.py [--quick] [--model NAME] [--parts compare,sweep,compile] [--seconds N]

Prints one JSON object a line. Each part of each model runs in a process of its own, which ends at the time limit.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelloop.tasks.decoder import Spec
from kernelloop.tasks.decoder.config import DENSE

PARTS = ("compare", "sweep", "compile")
QUICK_SECONDS = 55
NO_GPU = 3
CALLS = 30
SWEEP: dict[bool, list[dict[str, Any]]] = {
    True: [  # At batch 1.
        {"programs_per_sm": 3},
        {"tile": (8, 1024), "programs_per_sm": 6},
        {"tile": (32, 1024), "programs_per_sm": 2},
        {"tile": (16, 2048), "programs_per_sm": 2, "warps": 8},
        {"tile": (8, 1024)},
        {"programs_per_sm": 2},
        {"most_splits": 4},
        {"most_splits": 32},
    ],
    False: [
        {"programs_per_sm": 3},
        {"tile": (64, 128)},
        {"tile": (64, 512), "programs_per_sm": 2},
        {"most_splits": 4},
        {"most_splits": 32},
    ],
}


def load(folder: str, name: str, source: str) -> ModuleType:
    """From a file, since Triton reads a kernel's source."""
    path = Path(folder) / f"{name}.py"
    path.write_text(source)
    found = importlib.util.spec_from_file_location(name, path)
    assert found and found.loader
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def milliseconds(work: Callable[[], object], graphed: bool = True) -> list[float]:
    """The quartiles of device time. Every stack is many times larger than L2, so each call finds it cold."""
    import torch

    work()
    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        work = graph.replay
    events = [torch.cuda.Event(enable_timing=True) for _ in range(CALLS + 1)]
    for event in events:
        work()
        event.record()
    torch.cuda.synchronize()
    return statistics.quantiles(map(torch.cuda.Event.elapsed_time, events, events[1:]))


class Bench:
    def __init__(self, spec: Spec, folder: str) -> None:
        import torch

        self.spec = spec
        self.task, self.answer = load(folder, "task", spec.task.source), load(folder, "answer", spec.answer)
        with torch.device("cuda"):
            source, target = torch.zeros(2, 1 << 28)
            self.bandwidth = 2 * source.nbytes / milliseconds(lambda: target.copy_(source), graphed=False)[1]
            self.reference, self.inputs = self.task.Model(*self.task.get_init_inputs()), self.task.get_inputs()
        self.expected = self.reference(*self.inputs).float()
        self.common = {"task": spec.task.name, "gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
        self.common |= {"copy_tb_s": round(self.bandwidth / 1e9, 3)}

    def report(self, what: str, model: Callable[..., Any], graphed: bool = True, **knobs: Any) -> None:
        """`error` is relative to the eager output. It is no verdict: the judge gives those."""
        low, median, high = milliseconds(lambda: model(*self.inputs), graphed)
        error = float((model(*self.inputs).float() - self.expected).norm() / self.expected.norm())
        figures = {"ms": median, "spread": (high - low) / median, "share": self.spec.nbytes / median / self.bandwidth}
        rounded = {name: round(value, 4) for name, value in (figures | {"error": error}).items()}
        print(json.dumps({"what": what, **knobs, **rounded, **self.common}), flush=True)

    def kernel(self, what: str, **knobs: Any) -> None:
        import torch

        with torch.device("meta"):
            model = self.answer.ModelNew(*self.task.get_init_inputs())
        model.load_state_dict(self.reference.state_dict(), assign=True)
        vars(model).update(knobs)
        self.report(what, model, **knobs)

    def compare(self) -> None:
        self.kernel("looped")
        self.kernel("a launch a layer", launch_per="layer")
        self.kernel("a launch a stage", launch_per="stage")
        self.report("eager in a graph", self.reference)
        self.report("eager", self.reference, graphed=False)

    def sweep(self) -> None:
        for knobs in [{}, *SWEEP[self.spec.batch == 1]]:
            self.kernel("looped", **knobs)

    def compile(self) -> None:
        """One layer, called in a loop: the whole stack takes minutes to compile."""
        import torch

        model, options = self.reference, {"coordinate_descent_tuning": True}
        model.layer = torch.compile(model.layer, fullgraph=True, dynamic=False, options=options)
        self.report("torch.compile in a graph", model)


def run(spec: Spec, parts: list[str], folder: str) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # No helper processes to outlive this one.
    import torch

    if not torch.cuda.is_available():
        sys.exit(NO_GPU)
    with torch.no_grad():
        bench = Bench(spec, folder)
        for part in parts:
            getattr(bench, part)()


def main() -> int:
    configs = {config.name: config for config in DENSE}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="one model: compare, and sweep until a minute is over")
    parser.add_argument("--model", action="append", choices=configs, help="default: all")
    parser.add_argument("--parts", default=",".join(PARTS))
    parser.add_argument("--seconds", type=float, default=120, help="the limit for each part of each model")
    parser.add_argument("--batch", type=int, default=1, choices=range(1, 17), metavar="1..16")
    parser.add_argument("--context", type=int, default=512)
    options = parser.parse_args()
    if not set(options.parts.split(",")) <= set(PARTS) or options.context < 8 or options.seconds <= 0:
        parser.error(f"--parts takes some of {','.join(PARTS)}, --context at least 8, and --seconds more than 0")
    jobs = [(name, [part]) for name in options.model or configs for part in options.parts.split(",")]
    if options.quick:
        jobs, options.seconds = [(jobs[0][0], ["compare", "sweep"])], min(options.seconds, QUICK_SECONDS)
    failed = False
    for name, parts in jobs:
        spec = Spec("stack", configs[name], options.batch, options.context)
        with tempfile.TemporaryDirectory() as folder:
            process = multiprocessing.get_context("spawn").Process(target=run, args=(spec, parts, folder), daemon=True)
            process.start()
            process.join(options.seconds)
            if process.is_alive():
                print(f"{name}: {' and '.join(parts)} stopped at the limit of {options.seconds:g} s", file=sys.stderr)
                process.kill()
                process.join(3)
            elif process.exitcode == NO_GPU:
                print("error: this benchmark needs an NVIDIA GPU", file=sys.stderr)
                return 2
            else:
                failed |= process.exitcode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
