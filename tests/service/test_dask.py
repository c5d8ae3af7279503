"""A real scheduler and real workers, all on loopback."""

import json
import os
from concurrent.futures import as_completed
from types import SimpleNamespace

import pytest

from kernelloop import Judge, Settings, Task, UserError
from kernelloop.core.errors import JudgeOutage
from kernelloop.sandbox.service.protocol import Description

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")

NO_TASK = Task("none", "not a task")
# By default Dask listens on every interface, and finds its own address by a route to a public one.
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
PRETEND = """
from kernelloop.sandbox.service.host import Host
Host._gpu = lambda *_: {!r}
"""


@pytest.fixture
def cluster(start, until, tmp_path):
    def scheduler(*options):
        file = tmp_path / "scheduler.json"
        process = start("dask", "scheduler", *LOOPBACK, "--port", 0, "--scheduler-file", file, *options)
        until(lambda: file.exists() and file.read_text().endswith("}"))
        url = json.loads(file.read_text())["address"]

        def worker(*more, **settings):
            env = {f"DASK_KERNELLOOP__{key.upper()}": str(value) for key, value in settings.items()}
            env |= {"DASK_KERNELLOOP__DEVICE": "cpu", "TMPDIR": str(tmp_path)}
            line = "dask", "worker", url, *LOOPBACK, "--no-nanny", "--nthreads", 2, *options, *more
            return start(*line, env=os.environ | env)

        return SimpleNamespace(url=url, process=process, worker=worker)

    return scheduler


@pytest.mark.slow
def test_no_verdict_is_lost_or_doubled_when_a_worker_is_killed(cluster, relu, until):
    judges = cluster()
    workers = {name: judges.worker("--name", name, jobs=1) for name in ("a", "b")}
    # Each verdict shows which answer it is for.
    answers = [(relu.correct, relu.wrong, f"raise ValueError('answer {n}.')")[min(n % 4, 2)] for n in range(24)]
    with distributed.Client(judges.url, set_as_default=False, timeout=120) as watcher:
        watcher.wait_for_workers(2)
        with Judge(Settings(url=judges.url, timeout=200)) as judge:
            assert (judge.settings.jobs, judge.settings.timeout) == (2, 200)
            futures = [judge.submit(relu.task, answer) for answer in answers]
            next(as_completed(futures))
            busiest, held = max(watcher.processing().items(), key=lambda item: len(item[1]))
            workers.pop(watcher.scheduler_info()["workers"][busiest]["name"]).kill()
            verdicts = [future.result() for future in futures]
            assert held and len(watcher.nthreads()) == 1
            assert [v.status for v in verdicts] == ["correct", "wrong", "compile_error", "compile_error"] * 6
            assert all(f"answer {n}." in verdict.message for n, verdict in enumerate(verdicts) if n % 4 > 1)
            assert judge.admit(relu.task).admitted and judge.trace(relu.task).ops
            until(lambda: not watcher.who_has())
        with pytest.raises(UserError, match="unsafe_no_jail"):
            Judge(Settings(url=judges.url, unsafe_no_jail=True))


@pytest.mark.slow
def test_one_gpu_model_new_workers_and_outages(cluster, tmp_path, until):
    judges = cluster()
    (tmp_path / "other_gpu.py").write_text(PRETEND.format("NVIDIA H200"))
    first = judges.worker()
    with Judge(Settings(url=judges.url, outage_seconds=240)) as judge:
        judges.worker("--preload", tmp_path / "other_gpu.py")
        with distributed.Client(judges.url, set_as_default=False, timeout=120) as watcher:
            watcher.wait_for_workers(2)
        with Judge(Settings(url=judges.url)) as later:
            assert (judge.gpu, later.gpu) == (None, "NVIDIA H200")
        first.kill()
        first.wait()
        waiting = judge.submit(NO_TASK, "")
        until(lambda: judge.backend._away_since)
        assert not waiting.done()  # Although the other model's worker is idle.
        judges.worker()
        assert waiting.result().status == "bad_task"
    with Judge(Settings(url=judges.url, gpu_model="H200", outage_seconds=1)) as judge:
        judges.process.kill()
        judges.process.wait()
        with pytest.raises(JudgeOutage, match="was away"):
            judge.judge(NO_TASK, "")


def test_tls(cluster, certificate):
    files = "--tls-ca-file", certificate.cert, "--tls-cert", certificate.cert, "--tls-key", certificate.key
    judges = cluster("--protocol", "tls", *files)
    judges.worker()
    with pytest.raises(UserError, match="needs Dask's certificates"):
        Judge(Settings(url=judges.url))
    tls = {"ca-file": certificate.cert, "client.cert": certificate.cert, "client.key": certificate.key}
    with (
        dask.config.set({f"distributed.comm.tls.{key}": value for key, value in tls.items()}),
        Judge(Settings(url=judges.url, outage_seconds=240)) as judge,
    ):
        assert judges.url.startswith("tls://") and judge.judge(NO_TASK, "").status == "bad_task"


def test_the_gpu_model_that_can_do_most_is_chosen():
    from kernelloop.sandbox.service.over_dask import choose

    def worker(gpu, jobs):
        return Description(settings=Settings(jobs=jobs), gpu=gpu, target="", threads=2 * jobs)

    chosen = choose({"a": worker(None, 64), "b": worker("A100", 8), "c": worker("H100", 6), "d": worker("H100", 6)})
    assert (chosen.gpu, chosen.settings.jobs) == ("H100", 12)
