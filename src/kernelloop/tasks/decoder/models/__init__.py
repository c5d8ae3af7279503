"""The tasks' references, in PyTorch. They are assembled and specialised as text, and never imported.

A task is a class `SomeName` with a function `some_name_inputs`. Their arguments are named after the sizes of a `Spec`.
"""
