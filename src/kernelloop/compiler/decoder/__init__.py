"""The reference answers, in Triton. The generator reads these files as text, and never imports them.

The answer to the task `SomeName` in `tasks.decoder.models` is the class of the same name here.
"""
