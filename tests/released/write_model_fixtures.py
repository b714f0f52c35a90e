"""Writes model-722e8d4.tar.xz: that release's results, a checkpoint with its code, and pickles that name its modules.

It was run once, with that commit and `tests` on the path. Never run it again: a new release gets a new file.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

import torch
from helpers import random_ids, tiny_model
from model_paths import MODELS, results_of
from safetensors.torch import save_file

if __name__ == "__main__":
    target = Path(__file__).resolve().with_name("model-722e8d4")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        save_file({key: value for name in MODELS for key, value in results_of(name).items()}, "results.safetensors")
        with torch.no_grad():
            model, ids = tiny_model(lookback_keys=2, retention_layers=[0], num_sink_tokens=2), random_ids(2, 29)
            model.save_pretrained("sinks")
            expected = {"ids": ids, "logits": model(ids).logits, "generated": model.generate(ids, max_new_tokens=12)}
            save_file(expected, "sinks.safetensors")
            caches = {length: model(ids[:, :length]).cache for length in (5, 27)}
            model(ids[:, 27:28], cache=caches[27])
            torch.save({"config": model.config, "model": model, "caches": list(caches.values())}, "pickles.pt")
        shutil.make_archive(str(target), "xztar")
