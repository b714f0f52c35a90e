"""Writes an archive of what users store, and the public interface, with the code of a released commit.

    PYTHONPATH=CHECKOUT_OF_THAT_COMMIT python tests/released/write_fixtures.py format-1

Fixtures are written once for each format, and never again.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Trainer

sys.path.insert(0, str(Path(__file__).parent.parent))
from helpers import QUICK, random_ids, sentences, tiny_model, weights_in, write_documents
from interface import describe_interface

from xpos_hf.training import load_recipe, train

CHECKPOINTS = {
    "sinks": {"num_sink_tokens": 2, "tie_word_embeddings": True},
    "retention": {"retention_layers": [0], "position_embedding_type": "alibi"},
    "full": {"blockwise": False, "attention_bias": True},
}


@torch.no_grad()
def write_checkpoints():
    for name, fields in CHECKPOINTS.items():
        model, ids = tiny_model(**fields), random_ids(2, 29)
        model.save_pretrained(name)
        expected = {"ids": ids, "logits": model(ids).logits, "generated": model.generate(ids, max_new_tokens=12)}
        save_file(expected, f"{name}.safetensors")


def write_half_finished_run():
    corpus, recipe = write_documents(Path("corpus.jsonl"), sentences(60, words=150)), load_recipe("tiny", QUICK)
    train(recipe, corpus, "unbroken")
    save_file({"weights": weights_in(Path("unbroken"))}, "unbroken.safetensors")
    shutil.rmtree("unbroken")
    step = Trainer.training_step

    def interrupted(self, *args):
        if self.state.global_step == 12:
            raise KeyboardInterrupt
        return step(self, *args)

    Trainer.training_step = interrupted
    with contextlib.suppress(KeyboardInterrupt):
        train(recipe, corpus, "run")
    shutil.rmtree("run/checkpoint-5")
    Path("settings.json").write_text(json.dumps(QUICK))


if __name__ == "__main__":
    target = Path(__file__).resolve().parent / sys.argv[1]
    target.with_name("interface.txt").write_text("\n".join(describe_interface()) + "\n")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_checkpoints()
        write_half_finished_run()
        shutil.make_archive(str(target), "xztar")
