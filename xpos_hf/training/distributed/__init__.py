"""Training on several processes and nodes."""
