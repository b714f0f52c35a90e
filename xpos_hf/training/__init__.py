"""Pretrain or fine-tune a model from a recipe, with Transformers' `Trainer`.

A *recipe* holds all the settings of a training run. `load_recipe` reads one, `train` runs it, and `prepare` tokenizes a
large corpus ahead of time. The commands `xpos-hf train` and `xpos-hf prepare` call these functions.
"""

from .prepare_data import prepare
from .recipe.schema import Recipe, load_recipe
from .run import train

__all__ = ["Recipe", "load_recipe", "prepare", "train"]
