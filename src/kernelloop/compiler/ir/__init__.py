"""The compiler's own form of a computation: a few kinds of tensor op, and the index arithmetic that they stand for."""
