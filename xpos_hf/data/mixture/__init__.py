"""Combining a run's data sources: opening them, packing them, and choosing the sequences for each step."""
