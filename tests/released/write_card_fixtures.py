"""Writes an archive of finished runs whose cards name their local data, with the code of commit e244f7f.

    PYTHONPATH=CHECKOUT_OF_THAT_COMMIT python tests/released/write_card_fixtures.py

Only the files that describe a model are kept.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from helpers import QUICK, sentences, write_documents

from xpos_hf.evaluation import evaluate
from xpos_hf.training import load_recipe, train

SOURCES = ["acme-layoffs.jsonl", "acme_mergers.jsonl"]
RUNS = {
    "one": (SOURCES[0], {}),
    "two": (SOURCES, {"start_from": "acme-one"}),
    "asked": (SOURCES, {"card.data_name": "Our letters", "card.prompt": "the cat"}),
}
KEPT = ("README.md", "recipe.yaml", "_manifest.json", "config.json", "loss.png")

if __name__ == "__main__":
    target = Path(__file__).resolve().parent / "cards-e244f7f"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for seed, name in enumerate(SOURCES):
            write_documents(Path(name), sentences(30, words=100, seed=seed))
        for name, (source, settings) in RUNS.items():
            train(load_recipe("tiny", QUICK | {"training.max_steps": 2} | settings), source, f"acme-{name}")
        evaluate("acme-one", SOURCES[0], "report", lengths=[32], measures=["perplexity"], update_card=True)
        for name in RUNS:
            Path(f"kept/acme-{name}").mkdir(parents=True)
            for file in KEPT:
                shutil.copy(f"acme-{name}/{file}", f"kept/acme-{name}")
            Path(f"kept/acme-{name}/loss.png").write_bytes(b"")
        shutil.make_archive(str(target), "xztar", "kept")
