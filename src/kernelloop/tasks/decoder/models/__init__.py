"""The tasks' references, in PyTorch. The generator reads these files as text, and never imports them.

A task is a class `SomeName` with a function `some_name_inputs`. Their arguments are named after the sizes of a `Spec`.
"""
