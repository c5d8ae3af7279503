"""The judge for other trainers and agents. Each module imports its own library, and this one imports none."""

from kernelloop.integrations.grading import Grade, RawReply, grade
from kernelloop.integrations.prompting import prompts

__all__ = ["Grade", "RawReply", "grade", "prompts"]
