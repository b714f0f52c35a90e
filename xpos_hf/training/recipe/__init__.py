"""A run's settings, and the recipes that we ship."""
