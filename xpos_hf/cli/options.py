"""From options as they are typed to the workflows' arguments."""

import re

import torch

from ..errors import InputError
from ..support.loading import parse_device, parse_dtype


def training_overrides(device: str | None, dtype: str | None) -> dict[str, bool]:
    overrides = {}
    if device is not None and (chosen := parse_device(device)).index:
        raise InputError(
            f"Training takes the first GPU that it can see. Set CUDA_VISIBLE_DEVICES={chosen.index} instead."
        )
    if device is not None and chosen.type == "cpu":
        overrides["training.use_cpu"] = True
    if (precision := parse_dtype(dtype)) is not None:
        overrides |= {"training.bf16": precision == torch.bfloat16, "training.fp16": precision == torch.float16}
    return overrides


def words(text: str) -> list[str]:
    return re.findall(r"[^,;\s]+", text.lower())


def numbers(option: str, text: str | None) -> list[int] | None:
    if text is None:
        return None
    given = words(text)
    if not given or not all(re.fullmatch(r"0|[1-9]\d*", word) for word in given):
        raise InputError(f"{option} takes whole numbers between commas, such as 256,1024; got {text!r}.")
    return [int(word) for word in given]
