"""The judge where clusters run it: in cgroups, on small disks, beside cleaners, and under schedulers' signals."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from defences import RELU, RELU_OF_X
from sources import mapped, task

from kernelloop.sandbox import Judge, Settings
from kernelloop.sandbox.process import cgroup
from kernelloop.sandbox.process.fork_server import ForkServer
from kernelloop.sandbox.process.supervisor import descendants
from kernelloop.sandbox.protocol.jobs import Target

HONEST = mapped(RELU_OF_X)
V1 = "1 1 0:1 {root} {top}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n1 1 0:1 {root} {top}/mem rw - cgroup cgroup rw,memory"
V2 = "1 1 0:1 {root} {top}/all rw shared:9 - cgroup2 cgroup2 rw"
QUOTA_V1 = {"cpu/cpu.cfs_quota_us": 250, "cpu/cpu.cfs_period_us": 100, "mem/memory.limit_in_bytes": 4096}


@pytest.mark.parametrize(
    ("groups", "mounts", "root", "files", "expected"),
    [
        ("0::/", V2, "/", {"all/cpu.max": "50000 100000", "all/memory.max": 4096}, (1, 4096)),
        ("0::/", V2, "/", {"all/cpu.max": "max 100000", "all/memory.max": "max"}, (64, None)),
        ("0::/job/step", V2, "/", {"all/job/cpu.max": "400 100", "all/job/step/cpu.max": "800 100"}, (4, None)),
        ("0::/job", V2, "/", {"all/other/cpu.max": "100 100", "all/job/cpu.max": "9900 100"}, (64, None)),
        ("2:cpu,cpuacct:/pod\n1:memory:/pod\n0::/", f"{V1}\n{V2}", "/pod", QUOTA_V1, (3, 4096)),
        ("2:cpu,cpuacct:/", V1, "/", QUOTA_V1 | {"cpu/cpu.cfs_quota_us": -1}, (64, None)),
        ("", "", "/", {}, (64, None)),
    ],
)
def test_a_cgroups_limits_count(tmp_path, monkeypatch, groups, mounts, root, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name, text in (files | {"cgroup": groups, "mountinfo": mounts.format(root=root, top=tmp_path)}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert (cgroup.cores(tmp_path), cgroup.memory(tmp_path)) == (expected[0], expected[1] or physical)


def test_each_opening_of_a_lock_is_of_one_file():
    with contextlib.closing(ForkServer(Target(), enforce=True)) as server:
        first, second, other = (os.fdopen(server.open_lock(name)) for name in ("a", "a", "b"))
        with first, second, other:
            fcntl.flock(first, fcntl.LOCK_EX)
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with pytest.raises(BlockingIOError):
                fcntl.flock(second, fcntl.LOCK_SH | fcntl.LOCK_NB)


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    """A folder, which is a disk of 48 MiB and 2,000 files where mounting is allowed."""
    folder = tmp_path_factory.mktemp("disk")
    mount = ["mount", "-t", "tmpfs", "-o", "size=48m,nr_inodes=2000", "tmpfs", folder]
    mounted = shutil.which("mount") and not subprocess.run(mount, capture_output=True, check=False).returncode
    yield folder
    if mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(scope="module")
def cramped(disk):
    with Judge(Settings(device="cpu", jobs=1)) as judge:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tempfile, "tempdir", str(disk))
            assert judge.judge(RELU, HONEST).correct
        yield judge


@pytest.fixture
def small(disk):
    if not disk.is_mount():
        pytest.skip("needs the right to mount a tmpfs")
    return disk


@contextlib.contextmanager
def filled(disk, size):
    """With files of this size, until no more fit."""
    with tempfile.TemporaryDirectory(dir=disk) as folder:
        with contextlib.suppress(OSError):
            for number in range(10_000):
                Path(folder, str(number)).write_bytes(bytes(size))
        yield


@pytest.mark.parametrize("size", [1 << 20, 0], ids=["bytes", "files"])
def test_a_full_disk_is_the_judges_fault_and_is_not_remembered(cramped, small, size):
    new = task(f"x.relu()  # {size}")
    with filled(small, size):
        verdicts = [cramped.judge(RELU, HONEST), cramped.judge(new, HONEST)]
    assert [(v.status, "temporary disk" in v.message) for v in verdicts] == [("judge_error", True)] * 2
    assert cramped.judge(new, HONEST).correct


def test_a_judge_that_starts_on_a_full_disk_says_so(small, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(small))
    with filled(small, 1 << 20), Judge(Settings(device="cpu")) as judge:
        verdict = judge.judge(RELU, HONEST)
    assert (verdict.status, "temporary disk" in verdict.message) == ("judge_error", True)


@pytest.mark.parametrize(
    "code",
    [
        "raise OSError(28, 'No space left on device')",
        "open('big', 'wb').write(bytes(64 << 20))",
        "for n in range(9999): open(str(n), 'w').close()",
        "import os, shutil\nshutil.rmtree(os.getcwd())",
    ],
)
def test_an_answer_cannot_blame_the_disk(cramped, small, code):
    assert cramped.judge(RELU, code).status.answers_fault


def test_the_judge_outlives_a_cleaner(cramped, disk):
    def clean(pattern):
        for folder in disk.glob(pattern):
            shutil.rmtree(folder, ignore_errors=True)

    for pattern in "kernelloop-*/*/", "kernelloop-*":
        clean(pattern)
        assert cramped.judge(RELU, HONEST).correct
    running = cramped.submit(RELU, f"import time\nopen('began', 'w').close(); time.sleep(1)\n{HONEST}")
    while not (running.done() or list(disk.glob("*/*/began"))):
        time.sleep(0.01)
    clean("kernelloop-*")
    assert running.result().correct, running.result().message


JOB = """
import pathlib, shutil, sys
from kernelloop.sandbox import Judge, Settings
from kernelloop.sandbox.service import probe
pathlib.Path('/proc/self/oom_score_adj').write_text('990')
judge = Judge(Settings(device='cpu', timeout=3600))
assert judge.judge(probe.TASK, probe.ANSWER).correct
shutil.rmtree(next(pathlib.Path(sys.argv[1]).iterdir()), ignore_errors=True)
assert judge.judge(probe.TASK, probe.ANSWER).correct
judge.judge(probe.TASK, "import time; open('began', 'w').close(); time.sleep(3600)")
"""


def test_a_job_keeps_its_oom_score_and_leaves_no_folder_when_all_its_processes_are_terminated(tmp_path):
    with subprocess.Popen([sys.executable, "-c", JOB, tmp_path], env=os.environ | {"TMPDIR": str(tmp_path)}) as job:
        while not any("began" in files for _, _, files in os.walk(tmp_path)):
            assert job.poll() is None
            time.sleep(0.1)
        processes = [*descendants(job.pid), job.pid]
        scores = {int(Path(f"/proc/{pid}/oom_score_adj").read_text()) for pid in processes}
        for pid in processes:
            os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + 60
    while list(tmp_path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not list(tmp_path.iterdir())
    assert scores == {990, 1000}


HUGE = """
import os, pathlib, re
from kernelloop.sandbox.process import huge_pages
data = bytearray(range(256)) * (1 << 16)
huge_pages.collapse_heap()
kilobytes = re.search(r'AnonHugePages: +(\\d+)', pathlib.Path('/proc/self/smaps_rollup').read_text())[1]
if not os.fork():
    data[1 << 23] = 7
    os._exit(0)
os.wait()
assert data == bytearray(range(256)) * (1 << 16)
print(kilobytes)
"""


def test_a_heap_on_huge_pages_stays_the_parents_own():
    kilobytes = int(subprocess.run([sys.executable, "-c", HUGE], capture_output=True, check=True).stdout)
    if not kilobytes:
        pytest.skip("Linux gave no huge pages")
    assert kilobytes >= 2048
