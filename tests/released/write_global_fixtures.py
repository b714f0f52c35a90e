"""Writes an archive of models with global layers, and a cache of each, with the code of the commit that has the format.

    PYTHONPATH=CHECKOUT_OF_THAT_COMMIT python tests/released/write_global_fixtures.py 2

If that checkout needs its own `helpers.py`, copy this file there. Fixtures are written once for each format.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).parent.parent))
from helpers import random_ids, tiny_model

IDS = random_ids(1, 40)

# The second has one head of keys, and norms. So its weights have the same shapes with and without shifted keys.
GLOBAL_MODELS = {"plain": {}, "normed": {"num_key_value_heads": 1, "qk_norm": True}}


def new_global_model(name, **more):
    return tiny_model(global_layers=[0], hidden_size=16, intermediate_size=8, **GLOBAL_MODELS[name], **more)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        for name in GLOBAL_MODELS:
            model, folder = new_global_model(name), Path(scratch, name)
            model.save_pretrained(folder)
            model(IDS[:, :30]).cache.save(folder / "cache")
            save_file({"logits": model(IDS).logits}, folder / "logits")
        for code in Path(scratch).rglob("*.py"):
            code.unlink()
        shutil.make_archive(str(Path(__file__).resolve().parent / f"global-format-{sys.argv[1]}"), "xztar", scratch)
