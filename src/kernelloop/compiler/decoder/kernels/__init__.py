"""The text of the decoder's kernels, in Triton. It is assembled and specialised for a variant, and never imported.

The answer to the task `SomeName` in `tasks.decoder.models` is the class of the same name here.
"""
