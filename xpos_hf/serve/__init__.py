"""The OpenAI-compatible server: what `xpos-hf serve` adds to that of Transformers."""
