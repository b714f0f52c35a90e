"""Tokenized data on disk: the shards that `xpos-hf prepare` writes, and token ids from other tools."""
