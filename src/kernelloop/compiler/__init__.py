"""The rule-based writer: from a trace to nodes, from nodes to kernels, and from kernels to an answer."""
