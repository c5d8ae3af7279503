"""What a model is asked, and how its reply is read. Importing this does not import torch."""

from kernelloop.policy.prompt import Messages, build_prompt
from kernelloop.policy.reply import Reply, extract, format_reply, opens_thinking

__all__ = ["Messages", "Reply", "build_prompt", "extract", "format_reply", "opens_thinking"]
