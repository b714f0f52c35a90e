"""Several processes and nodes."""
