"""The model's code. A copy of it is saved with every checkpoint. Start reading at `modeling_xpos.py`."""
