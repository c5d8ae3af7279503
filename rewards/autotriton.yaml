# AutoTriton: 1 if correct.
preset: autotriton
