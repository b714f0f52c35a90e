"""`xpos-hf check`: whether a device's kernels give the right results, and how fast."""
