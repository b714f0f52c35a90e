"""A run's sources together: opened, packed, and in the order of its steps."""
