"""A check before training: one batch runs on the accelerator and on the CPU, so that a faulty kernel is noticed."""

import copy
import logging
import math
import os
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..model.modeling_xpos import XPosForCausalLM
from .probe import loss_and_gradients, relative_error, with_layers

logger = logging.getLogger(__name__)

# The relative error of the loss, and of each matrix's gradient. In fp32, a GPU may multiply in TF32.
_TOLERANCES = {torch.float32: 0.01, torch.bfloat16: 0.05, torch.float16: 0.01}

_SKIP = "XPOS_SKIP_DEVICE_CHECK"


def compare_with_cpu(model: Any, row: list[int], device: torch.device, dtype: torch.dtype) -> None:
    """Raise `InputError` if the loss or the gradients on `device` differ from the CPU's by more than rounding.

    `model` is in fp32 on the CPU, and is not changed. The tokens of `row` are read as one document, and as several.
    """
    if device.type == "cpu" or os.environ.get(_SKIP):
        return
    tokens, ids = torch.tensor(row[: 5 * model.config.attention_block_size // 2]).unique(return_inverse=True)
    with torch.random.fork_rng(devices=[]):
        part = _part_of(model, tokens)
    implementation = model.attention_implementation()
    cpu = torch.device("cpu")
    exact = _results(part, ids, "sdpa", cpu, torch.float32)
    errors = _errors(_results(part, ids, implementation, device, dtype), exact)
    if wrong := [name for name, error in errors.items() if not error <= _TOLERANCES[dtype]]:
        # Some weights are that sensitive to rounding, on any device. TF32 rounds as fp16 does.
        logger.info("%s differs from the CPU. Finding out whether rounding explains that.", device)
        usual = _errors(_results(part, ids, "sdpa", cpu, torch.float16 if dtype == torch.float32 else dtype), exact)
        wrong = [name for name in wrong if math.isfinite(usual[name]) and not errors[name] <= 3 * usual[name]]
    if wrong:
        raise InputError(
            f"On {device}, {wrong[0]} is off by {errors[wrong[0]]:.0%} from the CPU's, so a kernel is at fault. Run "
            f"`xpos-hf check`, and try another --dtype or version of torch. To skip this check, set {_SKIP}=1."
        )


def _part_of(model: Any, tokens: Tensor) -> Any:
    """Return a small copy of the model, with only these `tokens` in its vocabulary and one layer of each kind.

    The other layers use the same kernels.
    """
    first = {kind: index for index, kind in reversed(list(enumerate(model.config.layer_kinds)))}
    part = XPosForCausalLM(with_layers(model.config, list(first), len(tokens))).eval()
    for layer, index in zip(part.model.layers, first.values(), strict=True):
        layer.load_state_dict(model.model.layers[index].state_dict())
    for own, whole in ((part.model.embed_tokens, model.model.embed_tokens), (part.lm_head, model.lm_head)):
        own.load_state_dict({"weight": whole.weight[tokens]})
    return part


def _results(
    part: Any, ids: Tensor, implementation: str, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    model = copy.deepcopy(part).to(device)
    results: dict[str, Tensor] = {}
    model.set_attn_implementation(implementation)
    for kind, period in {"a whole row": len(ids), "a packed row": max(2, len(ids) // 3)}.items():
        positions = (torch.arange(len(ids))[None] % period).to(device)
        with torch.autocast(device.type, dtype) if dtype != torch.float32 else nullcontext():
            measured = loss_and_gradients(model, ids[None].to(device), positions)
        results |= {f"{name} for {kind}": value for name, value in measured.items()}
    return results


def _errors(results: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, float]:
    return {name: float(relative_error(results[name], value)) for name, value in exact.items()}
