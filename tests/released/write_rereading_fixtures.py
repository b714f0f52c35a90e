"""Writes chat-e244f7f.tar.xz: a conversation that rereads a document by its embeddings, with both its models.

It was run once, with that commit and `tests` on the path. Never run it again.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

from helpers import chat_pair, embedding_model, sentences

from xpos_hf.chat import Conversation
from xpos_hf.data import train_tokenizer

if __name__ == "__main__":
    target = Path(__file__).resolve().with_name("chat-e244f7f")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        fields = {"hidden_size": 16, "intermediate_size": 16, "tie_word_embeddings": True, "training_length": 512}
        model, tokenizer = chat_pair(train_tokenizer(sentences(200), vocab_size=300), **fields)
        model.save_pretrained("model")
        tokenizer.save_pretrained("model")
        for code in Path("model").glob("*.py"):
            code.unlink()
        embedding_model("meaning", [["quince", "999"]])
        filler = [text.partition(" ")[2].capitalize() for text in sentences(100, words=9)]
        chat = Conversation(model, tokenizer, "a café", reread_tokens=128, embeddings="meaning")
        chat.read(" ".join([*filler[:50], "Zebedee hid the quince jelly.", *filler[50:]]), "book")
        chat.send("Zebedee")
        chat.save("chat")
        expected = {"messages": chat.messages, "passages": [passage.text for passage in chat.passages]}
        Path("expected.json").write_text(json.dumps(expected))
        shutil.make_archive(str(target), "xztar")
