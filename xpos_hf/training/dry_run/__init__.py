"""What is worked out, shown and checked before the first step."""
