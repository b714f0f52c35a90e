"""Utilities that the commands share: output folders, model loading, terminal output and plots."""
