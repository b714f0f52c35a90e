"""Running `xpos-hf check`, and printing its report as Markdown that can be pasted into a bug report."""

import platform
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from typing import Any

import torch

from ..errors import InputError, first_line
from ..hub.privacy import short_name
from ..support.devices import device_name
from ..support.loading import load_config, parse_device
from ..support.terminal import printable
from .accuracy import TOLERANCES, Result, compare
from .cases import CASES
from .probe import probe_config
from .speed import race, timed_config, usual_dtype


def check(name: str | None, wanted_device: str | None, say: Callable[[str], None]) -> bool:
    """Print the report with `say`, and return whether all results are right. Only the config of `name` is read."""
    device = parse_device(wanted_device)
    given = None if name is None else load_config(name)
    if given is not None and given.model_type != "xpos":
        raise InputError(f"{name} is a {given.model_type} model. Convert it first with `xpos-hf convert`.")
    config = probe_config(given)
    left_out = list[str]()
    versions = f"xpos-hf {version('xpos-hf')}, torch {torch.__version__}, transformers {version('transformers')}"
    say(f"{printable(device_name(device))}, {platform.platform(terse=True)}, Python {platform.python_version()}")
    say(versions + (f", cuDNN {torch.backends.cudnn.version()}" if device.type == "cuda" else ""))
    like = "" if name is None else f", with the attention of {printable(short_name(name))}"
    say(f"\nThe worst relative error against float64 on the CPU, for random weights{like}: {_shape(config)}.\n")

    results = list(compare(config, device, left_out))
    say(_table(["Back end", "dtype", *CASES, "Allowed", "Kernels"], map(_row, results)) + "\n")
    for reason in dict.fromkeys(left_out):
        say(f"- Left out: {printable(reason)}")
    for result in results:
        for case in (case for case, error in result.errors.items() if isinstance(error, str)):
            say(f"- {result.implementation}, {_name(result.dtype)}, {case}: {printable(str(result.errors[case]))}")

    _say_speed(timed_config(given, device), device, say)
    failures = sum(len(result.failed) for result in results)
    say(f"\n**{failures} result(s) are WRONG.** Please report this." if failures else "\nAll results are right.")
    return not failures


def _say_speed(config: Any, device: torch.device, say: Callable[[str], None]) -> None:
    width = f"{config.num_hidden_layers} layers of width {config.hidden_size}, {_shape(config)}"
    say(f"\nTokens a second in {_name(usual_dtype(device))}, the best of 3 rounds: {width}.\n")
    try:
        rows = [
            (task, f"{ours:,.0f}", f"{llama:,.0f}", f"{ours / llama:.2f}×")
            for task, ours, llama in race(config, device)
        ]
    except (RuntimeError, ValueError) as error:  # Such as too little memory. The results above still stand.
        return say(f"Not measured: {printable(first_line(error))}")
    say(_table(["", "xPos", "Llama", "Ratio"], rows))


def _row(result: Result) -> list[str]:
    shown = {case: "an error" if isinstance(x, str) else f"{x:.1e}" for case, x in result.errors.items()}
    cells = [text + " WRONG" * (case in result.failed) for case, text in shown.items()]
    kernels = ", ".join(result.kernels) or "none fused"
    return [result.implementation, _name(result.dtype), *cells, f"{TOLERANCES[result.dtype]:.1e}", kernels]


def _shape(config: Any) -> str:
    heads = f"{config.num_attention_heads} heads and {config.num_key_value_heads} key heads of {config.head_dim}"
    return f"{heads}, in blocks of {config.attention_block_size}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a Markdown table, with aligned columns so that it also reads well in a terminal."""
    lines = [header, ["-" * max(3, len(name)) for name in header], *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
