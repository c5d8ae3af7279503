"""What the judge keeps of tasks on disk, and whose fault it is when GPU memory runs out."""

import os

import pytest
from defences import RELU, RELU_OF_X
from sources import mapped, task

from kernelloop.sandbox import Judge, Settings
from kernelloop.sandbox.runtime.disk_cache import DiskCache

CONSTANT = task("x * 0 + 1")
MISSING = task("__import__('not_installed_yet').f(x)")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELLOOP_CACHE", str(tmp_path))
    return tmp_path / "tasks-v1"


def test_a_later_judge_starts_no_process_for_a_known_task(judge, folder, monkeypatch):
    monkeypatch.delenv("KERNELLOOP_SEED")
    with judge.variant() as first:
        before = [*first.admit_many([RELU, CONSTANT]), first.trace(RELU)]
        calibration = first.backend._cache.calibration(RELU)
    assert [admission.admitted for admission in before[:2]] == [True, False]
    with Judge(Settings(device="cpu")) as second:
        monkeypatch.setattr(second.backend._stages.fork_server, "start", None)
        assert [*second.admit_many([RELU, CONSTANT]), second.trace(RELU)] == before
        assert second.backend._cache.calibration(RELU) == calibration
    assert folder.stat().st_mode & 0o777 == 0o700


def test_what_may_be_the_machines_fault_is_not_kept_and_damage_is_mended(judge, folder):
    with judge.variant() as first:
        assert not first.admit(MISSING).admitted and not folder.exists()
        assert first.admit(RELU).admitted
    whole = {path: path.read_bytes() for path in folder.iterdir()}
    for path, content in whole.items():
        path.write_bytes(content.replace(b"float32", b"float16")[:-1])
    with judge.variant() as second:
        assert second.judge(RELU, mapped(RELU_OF_X)).correct
        reading = second.judge(RELU, mapped(RELU_OF_X, f"open({str(next(iter(whole)))!r}, 'rb')"))
        writing = second.judge(RELU, mapped(RELU_OF_X, f"open({str(folder / 'new')!r}, 'wb')"))
    assert "PermissionError" in reading.message and "PermissionError" in writing.message
    assert all(DiskCache(folder.parent, 1 << 20).get(path.name) for path in whole)
    assert not any(b"float16" in path.read_bytes() for path in whole)


def test_the_least_recently_used_make_room(tmp_path):
    cache = DiskCache(tmp_path, 100 * 4096)
    for number in range(300):
        cache.put(f"{number}", b"x" * 4000)
        os.utime(tmp_path / "tasks-v1" / f"{number}", (number, number))
        assert cache.get("0") == b"x" * 4000
        assert len([*(tmp_path / "tasks-v1").iterdir()]) <= 100
    assert (cache.get("1"), cache.get("299")) == (None, b"x" * 4000)


def test_a_cache_that_is_off_or_cannot_be_written_keeps_nothing(tmp_path):
    (tmp_path / "file").touch()
    for cache in DiskCache(tmp_path, 0), DiskCache(tmp_path / "file", 1 << 20):
        cache.put("key", b"value")
        assert cache.get("key") is None
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.gpu
def test_inductors_code_is_kept_but_not_its_time(gpu_judge, folder):
    for _ in range(2):
        with gpu_judge.variant(baseline="compile", workers_per_gpu=1) as compiling:
            verdict = compiling.judge(RELU, mapped(RELU_OF_X))
            assert verdict.correct and verdict.baseline_ms > 0, verdict.message
            assert compiling.backend._cache._disk.get(compiling.backend._cache._key(RELU, "compiled compile"))
        assert len(list(folder.iterdir())) == 4  # The trace, the graph, the admission and the code.


@pytest.mark.gpu
def test_only_an_answers_own_allocations_are_its_fault(gpu_judge):
    import torch

    greedy = mapped(RELU_OF_X, "x = x.new_zeros(30_000_000_000)[: x.numel()].view_as(x).copy_(x)")
    verdict = gpu_judge.judge(RELU, greedy)
    assert verdict.status == "runtime_error" and "own buffers take 120 GB" in verdict.message
    large = task("torch.relu(x)", "torch.randn(1 << 29)")
    assert gpu_judge.admit(large).admitted
    others = torch.empty(torch.cuda.mem_get_info()[0] - (3 << 30), dtype=torch.uint8, device="cuda")
    assert gpu_judge.judge(large, mapped(RELU_OF_X)).status == "judge_error"
    del others
    torch.cuda.empty_cache()
    assert gpu_judge.judge(large, mapped(RELU_OF_X)).correct
