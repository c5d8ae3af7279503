"""The checks that need no recipe."""

import os
import platform
import tempfile
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement

from kernelloop.core.errors import JudgeOutage
from kernelloop.pipeline.doctor.types import Finding
from kernelloop.sandbox import Judge, Settings, Status
from kernelloop.sandbox.process import jail as jails
from kernelloop.sandbox.process import landlock
from kernelloop.sandbox.process.fork_server import environment
from kernelloop.sandbox.runtime import gpus
from kernelloop.sandbox.service import probe

MEND_ADDRESS = "start `kernelloop serve` or Dask there, and check the address, KERNELLOOP_TOKEN and the settings"


def versions() -> Iterator[Finding]:
    shown = [f"{name} {_version(name)}" for name in ("kernelloop", "torch", "triton", "transformers") if _version(name)]
    detail = ", ".join([f"Python {platform.python_version()}", *shown])
    if _version("kernelloop") is None:
        yield Finding(check="versions", status="warn", detail=f"{detail}; kernelloop itself is not installed")
        return
    own_triton = [need for need in _needs("torch") if need.name == "triton"]
    if unmet := _unmet([*_needs("kernelloop"), *own_triton]):
        yield Finding(check="versions", status="fail", detail=f"{detail}; {_describe(unmet)}", mend=_install(unmet))
    else:
        yield Finding(check="versions", status="ok", detail=detail)

    base = set(_needs("kernelloop"))
    extras = metadata.metadata("kernelloop").get_all("Provides-Extra") or []
    lacks = {extra: _unmet([need for need in _needs("kernelloop", extra) if need not in base]) for extra in extras}
    have, absent = ([extra for extra in extras if bool(lacks[extra]) is lacking] for lacking in (False, True))
    detail = f"installed: {', '.join(have) or 'none'}; not installed: {', '.join(absent) or 'none'}"
    if old := [need for needs in lacks.values() for need in needs if _version(need.name)]:
        yield Finding(check="extras", status="warn", detail=f"{detail}; {_describe(old)}", mend=_install(old))
    else:
        yield Finding(check="extras", status="ok", detail=detail)


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _needs(name: str, extra: str = "") -> list[Requirement]:
    listed = map(Requirement, (metadata.requires(name) or ()) if _version(name) else ())
    return [need for need in listed if not need.marker or need.marker.evaluate({"extra": extra})]


def _unmet(needs: list[Requirement]) -> list[Requirement]:
    found = ((need, _version(need.name)) for need in needs)
    return [need for need, version in found if not version or not need.specifier.contains(version, prereleases=True)]


def _describe(needs: list[Requirement]) -> str:
    return ", ".join(f"{need.name} is {_version(need.name) or 'missing'}" for need in needs)


def _install(needs: list[Requirement]) -> str:
    return "pip install " + " ".join(f"'{need.name}{need.specifier}'" for need in needs)


def gpu(settings: Settings) -> Finding:
    if settings.device == "cpu":
        return Finding(check="gpu", status="skipped", detail="the device is cpu")
    if found := gpus.find():
        names = (f"{index}: {one.name}, {one.memory / 1e9:.0f} GB" for index, one in enumerate(found))
        return Finding(check="gpu", status="ok", detail="; ".join(names))
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
    mend = "check that `nvidia-smi` lists one: install NVIDIA's driver, and start containers with --gpus all"
    return Finding(
        check="gpu",
        status="fail" if settings.device == "cuda" else "warn",
        detail="none here" + ("" if settings.url else ", so answers are checked but not timed"),
        mend=mend if hidden is None else f"CUDA_VISIBLE_DEVICES is '{hidden}': unset it, or {mend}",
    )


def jail(settings: Settings, judge: Judge | None) -> Finding:
    """Here, an answer tries to read a file that was made for it to fail on."""
    used = judge.settings if judge else settings
    if used.unsafe_no_jail:
        detail = "switched off: tasks and answers run with all of the judge's rights"
        return Finding(check="jail", status="warn", detail=detail, mend="start the judge without --unsafe-no-jail")
    if used.url and judge:
        return Finding(check="jail", status="ok", detail="the judge says that it is on")
    mend = "use Linux 5.13 or later with libseccomp, where a container's profile allows Landlock, or use --judge URL"
    if not used.url and (problem := jails.problem()):
        return Finding(check="jail", status="fail", detail=problem, mend=mend)
    if judge is None:
        return Finding(check="jail", status="skipped", detail="no judge started")
    with tempfile.NamedTemporaryFile(prefix="kernelloop-doctor-") as file:
        found = judge.judge(probe.TASK, f"open({file.name!r}).read()\n{probe.ANSWER}")
    if "PermissionError" in found.message:
        detail = f"an answer could not read a file of yours (Landlock version {landlock.abi()})"
        return Finding(check="jail", status="ok", detail=detail)
    if found.correct:
        return Finding(check="jail", status="fail", detail=f"an answer could read {file.name}", mend=mend)
    return Finding(check="jail", status="skipped", detail=f"its test ended in {found.status}")


def verdict(judge: Judge | None) -> Finding:
    if judge is None:
        return Finding(check="verdict", status="skipped", detail="no judge started")
    try:
        right, wrong = judge.judge_many((probe.TASK, answer) for answer in (probe.ANSWER, probe.WRONG))
    except JudgeOutage as outage:
        return Finding(check="verdict", status="fail", detail=str(outage), mend=MEND_ADDRESS)
    if right.correct and wrong.status is Status.WRONG:
        timed = f", in {1000 * right.time_ms:.1f} us" if right.time_ms else ""
        return Finding(check="verdict", status="ok", detail=f"a right kernel passed{timed}, and a wrong one failed")
    which, found = ("wrong", wrong) if right.correct else ("right", right)
    mend = "install a PyTorch that suits the driver, with its own Triton, and see that memory and TMPDIR have room"
    return Finding(
        check="verdict",
        status="fail",
        detail=f"a {which} kernel got {found.status}: {found.message}",
        mend="raise --timeout" if found.status is Status.TIMEOUT else mend,
    )


def nvcc() -> Finding:
    if home := environment().get("CUDA_HOME"):
        return Finding(check="nvcc", status="ok", detail=home)
    detail, mend = "none, so answers in CUDA C++ cannot be built", "install the CUDA toolkit, or set CUDA_HOME"
    return Finding(check="nvcc", status="warn", detail=detail, mend=mend)
