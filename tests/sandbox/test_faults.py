"""A fault costs the verdict of the answer that caused it, and no other."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest
from defences import RELU, RELU_OF_X
from sources import answer, launch, mapped, pointwise, task

from kernelloop.sandbox import Judge, Settings
from kernelloop.sandbox.process.supervisor import descendants

HONEST = mapped(RELU_OF_X)
SPIN = """
@triton.jit
def spin(flag_ptr):
    while tl.load(flag_ptr, volatile=True) == 0:
        pass
"""
FAULTS = {
    "runtime_error: illegal memory access": HONEST.replace("out_ptr + i", "out_ptr + i.to(tl.int64) + (1 << 44)"),
    "timeout: within": mapped(RELU_OF_X, "spin[(1,)](x.new_zeros(1))", top=SPIN),
    "runtime_error: memory": mapped(RELU_OF_X, f"big = x.new_empty(1 << 34, 2)\n{launch(target='big')}"),
}


@pytest.fixture
def own(each_judge):
    """A judge whose processes the test may kill, and a function that lists them."""
    others = set(descendants(os.getpid()))
    with Judge(Settings(device=each_judge.settings.device, timeout=8, workers_per_gpu=2)) as judge:
        yield judge, lambda: [pid for pid in descendants(os.getpid()) if pid not in others and parent_of(pid, others)]


def parent_of(pid, others):
    """False for a process of some other judge's."""
    while pid != os.getpid():
        if pid in others:
            return False
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return True


def test_neighbours_of_a_fault_are_judged_as_usual_and_killed_processes_are_replaced(own):
    judge, processes = own
    assert judge.judge(RELU, HONEST).correct
    futures = {
        name: [judge.submit(RELU, text), judge.submit(RELU, f"{HONEST}# {name}")] for name, text in FAULTS.items()
    }
    for name, (fault, neighbour) in futures.items():
        status, words = name.split(": ")
        assert fault.result().status == status, fault.result().message
        assert words in fault.result().message
        assert neighbour.result().correct, neighbour.result().message
    time.sleep(3 if judge.gpu else 0)  # Workers are being replaced.
    for pid in processes():
        os.kill(pid, signal.SIGKILL)
    verdict = judge.judge(RELU, HONEST)
    assert verdict.correct, verdict.message


def test_descriptors_and_processes_do_not_pile_up_and_closing_leaves_none():
    before, others = len(os.listdir("/proc/self/fd")), set(descendants(os.getpid()))  # noqa: PTH208
    with Judge(Settings(device="cpu", jobs=1)) as judge:
        counts = []
        for round_ in range(3):
            assert len(list(judge.judge_many((RELU, f"raise ValueError({round_}, {n})") for n in range(8)))) == 8
            counts.append((len(os.listdir("/proc/self/fd")), len(set(descendants(os.getpid())) - others)))  # noqa: PTH208
    assert counts[1] == counts[2]
    assert set(descendants(os.getpid())) <= others
    assert len(os.listdir("/proc/self/fd")) <= before  # noqa: PTH208


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x = 1\nwhile x: pass", "line 2, `while x: pass`: compiling and calling"),
        ("import signal, time\nsignal.alarm(0)\ntime.sleep(3600)", "did not finish within 3 s"),
    ],
)
def test_a_timeout_names_its_line_and_holds_without_the_answers_help(hasty, text, words):
    verdict = hasty.judge(RELU, text)
    assert verdict.status == "timeout"
    assert words in verdict.message


@pytest.fixture(scope="module")
def hasty():
    with Judge(Settings(device="cpu", timeout=3)) as judge:
        yield judge


def test_closing_ends_an_answer_that_is_still_running():
    judge = Judge(Settings(device="cpu", timeout=3600))
    assert judge.admit(RELU).admitted
    future = judge.submit(RELU, "import time\ntime.sleep(3600)")
    threading.Timer(1, judge.close).start()
    assert not future.result(timeout=120).correct


@pytest.mark.gpu
def test_a_six_gigabyte_task_is_judged_within_24():
    large = task("x * torch.sigmoid(x)", "torch.rand(4096, 393216)")
    text = answer(pointwise("x * tl.sigmoid(x)"), f"out = torch.empty_like(x)\n{launch()}\nreturn out")
    with Judge(Settings(device="cuda", workers_per_gpu=1, gpu_memory_gb=23)) as judge:
        verdicts = [judge.judge(task("x.relu()", "torch.rand(4096, 393216)"), HONEST), judge.judge(large, text)]
    assert [verdict.status for verdict in verdicts] == ["correct"] * 2, verdicts


def test_a_prepared_answer_gets_the_verdict_that_it_would_have_got(judge):
    texts = [HONEST, HONEST.replace("\n", "\r\n"), mapped("x"), "def broken(:", "", "#" * (2 << 20)]
    expected = [(v.status, v.launches) for v in judge.judge_many((RELU, text) for text in texts)]
    for text in texts:
        judge.prepare(RELU, text)
    judge.prepare(task("1 / 0", "torch.rand(4)"), HONEST)
    assert [(v.status, v.launches) for v in judge.judge_many((RELU, text) for text in texts)] == expected
    assert [status for status, _ in expected[:2]] == ["correct"] * 2
