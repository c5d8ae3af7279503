"""`optimize` and the `torch.compile` back end: verified kernels for a model's fragments, and Inductor for the rest."""
