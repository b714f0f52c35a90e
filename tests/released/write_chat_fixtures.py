"""Writes chat-format-1.tar.xz: a conversation and a cache, with the model that saved them, and how each goes on.

It was run once, with `tests` on the path. Never run it again: a new format gets a new file.
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from helpers import chat_pair, random_ids, sentences

from xpos_hf.chat import Conversation
from xpos_hf.data import train_tokenizer

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        folder = Path(scratch)
        fields = {"hidden_size": 16, "intermediate_size": 16, "tie_word_embeddings": True}
        tokenizer = train_tokenizer(sentences(200), vocab_size=300)
        model, tokenizer = chat_pair(tokenizer, **fields, lookback_keys=2, retention_layers=[0])
        model.save_pretrained(folder), tokenizer.save_pretrained(folder)
        for code in folder.glob("*.py"):
            code.unlink()
        chat, cache = Conversation(model, tokenizer, "a café"), model(random_ids(1, 100)).cache
        for message in sentences(4, words=9):
            chat.send(message)
        chat.save(folder / "chat"), cache.save(folder / "cache")
        chat.send("the dog")
        logits = model(torch.tensor([[5]]), cache=cache).logits[0, 0]
        (folder / "expected.json").write_text(json.dumps({"messages": chat.messages, "logits": logits.tolist()}))
        shutil.make_archive(str(Path(__file__).with_name("chat-format-1")), "xztar", folder)
