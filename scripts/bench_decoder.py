"""Times the looped reference answers on a GPU, against copy bandwidth, PyTorch, and the same kernel launched in parts.

    python scripts/bench_decoder.py [--quick] [--model NAME] [--parts compare,sweep,compile] [--seconds N]

Prints one JSON object a line. Each part of each model runs in a process of its own, which ends at the time limit.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch

from kernelloop.inference.generation.kernel import load_source
from kernelloop.tasks.decoder import Spec
from kernelloop.tasks.decoder.config import DENSE, WIDE

PARTS = ("compare", "sweep", "compile")
QUICK_SECONDS = 55
NO_GPU = 3
CALLS = 30


def milliseconds(work: Callable[[], object], graphed: bool = True) -> list[float]:
    """The quartiles of device time. Every stack is many times larger than L2, so each call finds it cold."""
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


class StackBench:
    """One stack's reference and inputs on the GPU."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.task = spec, load_source(spec.task.source)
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
        figures = {"ms": median, "spread": (high - low) / median, "share": self.spec.traffic / median / self.bandwidth}
        rounded = {name: round(value, 4) for name, value in (figures | {"error": error}).items()}
        print(json.dumps({"what": what, **knobs, **rounded, **self.common}), flush=True)

    def kernel(self, what: str, launch_per: str = "step", **changes: Any) -> None:
        """The reference answer, with these changes to its `DecoderVariant`."""
        variant = replace(self.spec.variant, **changes)
        with torch.device("meta"):
            model = load_source(variant.kernel("Stack")).ModelNew(*self.task.get_init_inputs())
        model.load_state_dict(self.reference.state_dict(), assign=True)
        model.launch_per = launch_per
        self.report(what, model, **asdict(variant.schedule))

    def compare(self) -> None:
        self.kernel("looped")
        self.kernel("a launch a layer", launch_per="layer")
        self.kernel("a launch a stage", launch_per="stage")
        self.kernel("a launch a stage, overlapped", launch_per="stage", overlapped=True)
        self.report("eager in a graph", self.reference)
        self.report("eager", self.reference, graphed=False)

    def sweep(self) -> None:
        first = self.spec.variant.schedule
        for schedule in first, *first.neighbours():
            self.kernel("looped", schedule=schedule)

    def compile(self) -> None:
        """One layer, called in a loop: the whole stack takes minutes to compile."""
        model, options = self.reference, {"coordinate_descent_tuning": True}
        model.layer = torch.compile(model.layer, fullgraph=True, dynamic=False, options=options)
        self.report("torch.compile in a graph", model)


def run(spec: Spec, parts: list[str]) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # No helper processes to outlive this one.
    if not torch.cuda.is_available():
        sys.exit(NO_GPU)
    with torch.no_grad():
        bench = StackBench(spec)
        for part in parts:
            getattr(bench, part)()


def main() -> int:
    configs = {config.name: config for config in (*DENSE, *WIDE)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="one model: compare, and sweep until a minute is over")
    parser.add_argument("--model", action="append", choices=configs, help="default: those of the suite `decoder`")
    parser.add_argument("--parts", default=",".join(PARTS))
    parser.add_argument("--seconds", type=float, default=120, help="the limit for each part of each model")
    parser.add_argument("--batch", type=int, default=1, choices=range(1, 17), metavar="1..16")
    parser.add_argument("--context", type=int, default=512)
    options = parser.parse_args()
    if not set(options.parts.split(",")) <= set(PARTS) or options.context < 8 or options.seconds <= 0:
        parser.error(f"--parts takes some of {','.join(PARTS)}, --context at least 8, and --seconds more than 0")
    jobs = [
        (name, [part])
        for name in options.model or [config.name for config in DENSE]
        for part in options.parts.split(",")
    ]
    if options.quick:
        jobs, options.seconds = [(jobs[0][0], ["compare", "sweep"])], min(options.seconds, QUICK_SECONDS)
    failed = False
    for name, parts in jobs:
        spec = Spec("stack", configs[name], options.batch, options.context)
        process = multiprocessing.get_context("spawn").Process(target=run, args=(spec, parts), daemon=True)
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
