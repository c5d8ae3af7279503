"""Recording: runs an answer or a reference on tensors without data, and notes what it does."""
