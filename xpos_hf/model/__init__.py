"""The code that is saved with every checkpoint. Start at `modeling_xpos.py`."""
