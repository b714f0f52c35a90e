"""Pretraining and tuning with the stock `Trainer`, from a recipe."""

from .preparing import prepare
from .recipe import Recipe, load_recipe
from .run import train

__all__ = ["Recipe", "load_recipe", "prepare", "train"]
