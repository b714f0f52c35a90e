"""Rows that lie on disk: our own shards, and ids from elsewhere."""
