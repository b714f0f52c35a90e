"""Writes an archive of unfinished runs whose order of rows must stay, with the code of the commit that has the format.

    PYTHONPATH=CHECKOUT_OF_THAT_COMMIT python tests/released/write_run_fixtures.py 1

Fixtures are written once for each format, and never again.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).parent.parent))
from helpers import QUICK, sentences, stop_at, weights_in, write, write_documents

from xpos_hf import training
from xpos_hf.data import train_tokenizer
from xpos_hf.training import load_recipe, train

SETTINGS = QUICK | {"model.hidden_size": 8, "model.intermediate_size": 8, "model.num_hidden_layers": 1}
SETTINGS |= {"model.num_attention_heads": 2, "training.max_steps": 8, "training.save_steps": 3}
MIXED = ["texts,weight=2", "chats.jsonl"]

# For each format and run: the recipe, the source, and more settings.
RUNS = {
    "1": {
        "stream": ("tiny", "texts", {"data.streaming": True}),
        "small": ("small", "texts", {"training.max_steps": 6}),
    },
    "2": {
        "stream": ("tiny", MIXED, {"data.streaming": True, "training.tokens_per_step": 160}),
        "mixture": ("tiny", MIXED, {"training.tokens_per_step": 160}),
    },
    "3": {
        "stream": ("tiny", MIXED, {"data.streaming": True, "training.tokens_per_step": 32 * 40}),
        "mixture": ("tiny", "prepared", {"training.tokens_per_step": 160}),
    },
    "3-blocks": {
        "short-rows": ("mini", "texts", {"data.row_length": 16, "data.copying": 1.0, "data.copying_drill_steps": 0}),
        "longer": ("tiny", "texts", {"start_from": "base", "model.training_length": 64}),
    },
    "3-data": {
        "held-out": ("tiny", "splits", {}),
        "guessed": ("tiny", "preferences.jsonl", {}),
        "long-chats": ("tiny", "long-chats.jsonl", {}),
        "padded": ("tiny", "ids.jsonl", {"data.tokenizer": "words"}),
    },
    "4": {"short-rows": ("mini", "texts", {"data.row_length": 16, "data.copying_drill_steps": 0})},
    "5": {"short-rows": ("mini", "texts", {"data.row_length": 16, "data.copying_drill_steps": 0})},
}
GLOBAL = {"model.global_layers": [0], "data.row_length": 48, "data.long_row_length": 96}
RUNS["5-global"] = {
    "without-exercises": ("mini-long", "texts", GLOBAL | {"data.copying": 0}),
    "with-exercises": ("mini-long", "texts", GLOBAL),
}
RUNS["6"] = {"global": ("mini-long", "texts", GLOBAL | {"data.copying": 1.0})}


def write_run(name, recipe, source, settings):
    recipe_of_run = load_recipe(recipe, SETTINGS | settings)
    if source == "prepared":
        training.prepare(recipe_of_run, MIXED, source)
    if "start_from" in settings:
        train(load_recipe(recipe, SETTINGS | {"training.save_strategy": "no"}), source, settings["start_from"])
    train(recipe_of_run, source, "unbroken")
    save_file({"weights": weights_in(Path("unbroken"))}, f"{name}.safetensors")
    shutil.rmtree("unbroken")
    stop_at(3, recipe_of_run, source, name)
    for code in Path().rglob("*.py"):  # A resume does not read it, and it is most of the size.
        code.write_text(" " * code.stat().st_size)
    Path(f"{name}.json").write_text(json.dumps([recipe, source, SETTINGS | settings]))


def write_data_that_is_now_read_otherwise():
    def lines(rows):
        return "\n".join(map(json.dumps, rows))

    texts, tokenizer = sentences(24), train_tokenizer(sentences(24), 300)
    tokenizer.save_pretrained("words")
    reply = [{"role": "assistant", "content": "a"}]
    chats = ([{"role": "developer", "content": "<|endoftext|>"}, {"role": "assistant", "content": x}] for x in texts)
    files = {
        "splits/train.jsonl": lines({"text": text} for text in texts[:12]),
        "splits/eval.jsonl": lines([{"text": text} for text in texts[12:]] + [{"body": texts[0]}] * 3),
        "splits/page.html": texts[0],
        "preferences.jsonl": lines({"prompt": text, "chosen": reply} for text in texts),
        "long-chats.jsonl": lines({"messages": chat} for chat in chats),
        "ids.jsonl": lines({"input_ids": (ids + [0] * 50)[:50]} for ids in tokenizer(texts).input_ids),
    }
    write(Path(), files)


if __name__ == "__main__":
    target = Path(__file__).resolve().parent / f"runs-format-{sys.argv[1]}"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("texts").mkdir()
        for seed in range(3):
            write_documents(Path(f"texts/{seed}.jsonl"), sentences(12, seed=seed))
        pairs = ({"prompt": text[:5], "completion": text[5:]} for text in sentences(30, words=3))
        Path("chats.jsonl").write_text("\n".join(map(json.dumps, pairs)))
        if sys.argv[1] == "3-data":
            write_data_that_is_now_read_otherwise()
        for name, run in RUNS[sys.argv[1]].items():
            write_run(name, *run)
        shutil.make_archive(str(target), "xztar")
