"""Speed and memory, beside stock models."""
