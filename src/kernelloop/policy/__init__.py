"""What a model is asked, how it is run, and how its reply is read. Importing this does not import torch."""

from kernelloop.policy.backends import ModelSpec, open_model
from kernelloop.policy.checkpoint import SHIPPED, LocalModel
from kernelloop.policy.feedback import exchange, feedback
from kernelloop.policy.generation import Completion, Generator, Sampling
from kernelloop.policy.prompt import Messages, build_prompt
from kernelloop.policy.remote import RemoteModel
from kernelloop.policy.reply import Reply, extract, format_reply, opens_thinking
from kernelloop.policy.server import Server

__all__ = [
    "SHIPPED",
    "Completion",
    "Generator",
    "LocalModel",
    "Messages",
    "ModelSpec",
    "RemoteModel",
    "Reply",
    "Sampling",
    "Server",
    "build_prompt",
    "exchange",
    "extract",
    "feedback",
    "format_reply",
    "open_model",
    "opens_thinking",
]
