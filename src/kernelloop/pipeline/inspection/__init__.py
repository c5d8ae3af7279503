"""The health of a run, finished or not, read from its folder. Nothing is written there, and torch is not imported."""

from kernelloop.pipeline.inspection.stages import inspect_run
from kernelloop.pipeline.inspection.types import AnswerStats, RunHealth, StageHealth
from kernelloop.pipeline.inspection.views import as_page, print_health

__all__ = ["AnswerStats", "RunHealth", "StageHealth", "as_page", "inspect_run", "print_health"]
