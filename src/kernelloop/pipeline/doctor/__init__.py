"""What works on this machine, and how to mend what does not. Only the checks of a recipe import torch."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from kernelloop.core.errors import UserError
from kernelloop.pipeline.doctor.types import Finding, Training
from kernelloop.sandbox import Judge, Settings

__all__ = ["Finding", "Training", "examine"]


def examine(settings: Settings, trainings: Sequence[Training] = (), measure: bool | None = None) -> Iterator[Finding]:
    """Each finding as soon as it is known. One failure stops only the checks that depend on it.

    Each training is timed for a few steps where that is quick and fits; `measure` makes that always or never.
    """
    from kernelloop.pipeline.doctor import machine

    yield from machine.versions()
    yield machine.gpu(settings)
    with ExitStack() as stack:
        judge, mend = None, machine.MEND_ADDRESS if settings.url else "change the setting, or mend what it names"
        try:
            judge = stack.enter_context(Judge(settings))
        except UserError as error:
            yield Finding(check="judge", status="fail", detail=str(error), mend=mend)
        else:
            where = f"at {settings.url}" if settings.url else "in-process"
            how = f"{judge.settings.engine} engine, {judge.settings.policy} policy, {judge.settings.jobs} jobs"
            yield Finding(check="judge", status="ok", detail=f"{where}, on {judge.gpu or 'the CPU'}: {how}")
        yield machine.jail(settings, judge)
        yield machine.verdict(judge)
        if judge and judge.gpu and not settings.url:
            yield machine.nvcc()
        if trainings:
            from kernelloop.pipeline.doctor import recipe

            for training in trainings:
                yield from recipe.examine(training, judge, settings.device, measure)
