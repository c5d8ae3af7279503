"""The rule-based writer: from a graph to operations, from operations to kernels, and from kernels to an answer."""
