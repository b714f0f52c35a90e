"""Tokenizing documents and packing them into sequences of one length."""
