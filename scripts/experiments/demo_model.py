"""Store a finished run of the `demo-model` recipe as the package's demo model is stored, and measure what was stored.

xpos-hf train demo-model --data BOOKS --output runs/demo-run
python -m scripts.experiments.demo_model runs/demo-run --data BOOKS --output runs/demo-model
"""

import argparse
import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from ..measuring import measured_once
from .recall_study import Figures, RecallStudy, print_figures


def store(run: Path, folder: Path) -> None:
    """In fp16, and without code. The config still says float32, which is therefore what `from_pretrained` gives."""
    folder.mkdir(parents=True)
    weights = load_file(run / "model.safetensors")
    halved = {name: x.half() if x.is_floating_point() else x for name, x in weights.items()}
    save_file(halved, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((run / "config.json").read_bytes())
    del config["auto_map"]
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(run / name, folder)


def measure(folder: Path, data: str, lengths: list[int]) -> Figures:
    study = RecallStudy(folder, data)
    short, _, longest = lengths
    figures = study.perplexity([short // 16, short]) | study.recall(lengths) | study.rare_word_losses(short)
    for length in lengths:
        figures |= study.numbers(length)
    return figures | study.cost_of_other_books(longest) | study.repetition()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--data", required=True, help="books, with a validation split")
    parser.add_argument("--output", required=True, type=Path, help="its subfolder `model` gets the checkpoint")
    parser.add_argument("--lengths", type=int, nargs=3, default=[8192, 131_072, 1_048_576])
    args = parser.parse_args()
    folder = args.output / "model"
    if not folder.exists():
        store(args.run, folder)
    figures = measured_once(args.output / "figures.json", lambda: measure(folder, args.data, args.lengths))
    print_figures("The demo model", {"Measured": figures})


if __name__ == "__main__":
    main()
