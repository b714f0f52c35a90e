"""What the `xpos-hf` command does beyond the workflows. Its arguments are in `xpos_hf_cli`."""

from xpos_hf_cli import app, main

__all__ = ["app", "main"]
