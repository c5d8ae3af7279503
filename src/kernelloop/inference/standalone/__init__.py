"""The file that `write` saves: the kernels, the task, and the checks that stand between a caller and the kernels."""
