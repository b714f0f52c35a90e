"""What the experiments that train share: their options, and runs that are made only once."""

import argparse
from pathlib import Path

from xpos_hf.training import Recipe, train
from xpos_hf.training.checkpoints.run_folder import is_finished


def parser_for_runs(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    return parser


def train_once(recipe: Recipe, data: str, folder: Path) -> None:
    if not is_finished(folder, recipe):
        train(recipe, data, folder)
