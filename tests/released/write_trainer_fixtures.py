"""Writes what a user's own Trainer script stores, with the release that is on the path. It uses only public names.

    PYTHONPATH=CHECKOUT_OF_THAT_COMMIT python tests/released/write_trainer_fixtures.py FOLDER/COMMIT

trainer-format-N.tar.xz holds such a folder for each release that wrote format N. Never write a fixture again.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Trainer, TrainingArguments

from xpos_hf import XPosConfig, XPosForCausalLM

SHAPE = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = torch.randint(16, (1, 90), generator=torch.Generator().manual_seed(0))


def new_model():
    torch.manual_seed(0)
    return XPosForCausalLM(XPosConfig(**SHAPE, training_length=32, initializer_range=0.5))


def trainer_for(model, folder):
    """Its sequences are shorter than the training length, and the longest comes before the first checkpoint."""
    rows = [dict.fromkeys(("input_ids", "labels"), IDS[0, :length].tolist()) for length in (12, 6, 8, 6)]
    settings = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "learning_rate": 1e-2, "save_steps": 2}
    args = TrainingArguments(folder, use_cpu=True, train_sampling_strategy="sequential", **settings)
    return Trainer(model, args, train_dataset=rows)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    trainer = trainer_for(new_model(), folder / "run")
    trainer.train()
    trainer.save_model()
    torch.save(trainer.model.state_dict(), folder / "weights.pt")
    new_model().config.save_pretrained(folder / "config")
    models = {name: XPosForCausalLM.from_pretrained(folder / name) for name in ("run", "run/checkpoint-2")}
    for name in ("run", "config"):
        models[f"weights in {name}"] = XPosForCausalLM(XPosConfig.from_pretrained(folder / name))
        models[f"weights in {name}"].load_state_dict(torch.load(folder / "weights.pt"))
    with torch.no_grad():
        save_file({name: model.eval()(IDS).logits for name, model in models.items()}, folder / "logits.safetensors")
