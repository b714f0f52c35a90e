"""What the experiments on rereading and look-back share: their options, their models and their saved results."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from xpos_hf.convert import convert
from xpos_hf.support.loading import best_device, load_for_inference, load_tokenizer

from ..measuring import describe_machine, measured_once

# Half of SmolLM2's context, as `convert` gives it.
DEFAULT_BLOCK_SIZE = 4096


@dataclass
class Study:
    args: argparse.Namespace

    @property
    def unit(self) -> int:
        """Lengths are multiples of this, so that they are small under small blocks."""
        return min(self.args.block_size, 1024)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.args.model)

    @cached_property
    def folder(self) -> Path:
        """That of the converted model."""
        folder = self.args.output / f"{Path(self.args.model).name}-{self.args.block_size}"
        if not folder.exists():
            convert(self.args.model, folder, block_size=self.args.block_size)
        return folder

    @cached_property
    def original(self) -> Any:
        return load_for_inference(self.args.model)

    @cached_property
    def blocks(self) -> Any:
        return load_for_inference(self.folder, reread_tokens=0)

    @cached_property
    def rereading(self) -> Any:
        return load_for_inference(self.folder)

    def once(self, name: str, measure: Callable[[], Any]) -> Any:
        return measured_once(self.args.output / f"{name}.json", measure)


def parser_for(description: str | None, model: str, block_size: int = 1024) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", required=True, type=Path, help="each result is kept here, so that a run resumes")
    parser.add_argument("--model", default=model)
    parser.add_argument("--block-size", type=int, default=block_size)
    return parser


@torch.no_grad()
def run_parts(
    parser: argparse.ArgumentParser, parts: Mapping[str, Callable[[Any], str]], kind: type[Study] = Study
) -> None:
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; by default all")
    study = kind(parser.parse_args())
    if unknown := set(study.args.parts) - parts.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    print(describe_machine(best_device()))
    for name in study.args.parts or parts:
        print(f"\n## {name}\n\n{parts[name](study)}\n", flush=True)
