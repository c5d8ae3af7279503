"""The whole loop from one recipe: curate, train, evaluate. Importing this does not import torch."""

from kernelloop.pipeline.recipe import Recipe, built_in, load_recipe
from kernelloop.pipeline.stages import Stage, run

__all__ = ["Recipe", "Stage", "built_in", "load_recipe", "run"]
