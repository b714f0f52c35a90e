"""Pretraining and tuning with the stock `Trainer`, from a recipe."""

from .prepare_data import prepare
from .recipe.schema import Recipe, load_recipe
from .run import train

__all__ = ["Recipe", "load_recipe", "prepare", "train"]
