"""The plugin that `verifiers` knows as `kernelloop-verifiers`."""

from kernelloop.integrations.verifiers import ChatHarness, KernelEnv, KernelTaskset

__all__ = ["ChatHarness", "KernelEnv", "KernelTaskset"]
