"""Recipes, which hold a training run's settings, and the YAML recipes that ship with the package."""
