"""Runs Triton's IR on the CPU with NumPy, many programs at a time.

Triton's own interpreter runs a kernel's Python, which could then do anything. The IR is data: every access is
bounds-checked, arithmetic has the GPU's types, and the worker that checks the result can run it safely.
"""
