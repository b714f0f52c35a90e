"""A run's output folder: writing checkpoints, resuming from them, and pushing them to the Hub."""
