"""Prints a plan as Triton kernels and the module that launches them."""
