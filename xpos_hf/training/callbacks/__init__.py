"""Trainer callbacks that monitor a run and report its progress."""
