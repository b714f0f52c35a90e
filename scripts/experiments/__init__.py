"""What the models learn and recall."""
