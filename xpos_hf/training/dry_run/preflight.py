"""One small batch on the accelerator and on the CPU, since a wrong kernel would spoil a run without a sign."""

import copy
import logging
import math
import os
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError
from ...model.modeling_xpos import XPosForCausalLM

logger = logging.getLogger(__name__)

# The relative error of the loss, and of each matrix's gradient. In fp32, a GPU may multiply in TF32.
_TOLERANCES = {torch.float32: 0.01, torch.bfloat16: 0.05, torch.float16: 0.01}

_SKIP = "XPOS_SKIP_DEVICE_CHECK"


def compare_with_cpu(model: Any, row: list[int], device: torch.device, dtype: torch.dtype) -> None:
    """`model` is in fp32 on the CPU, and stays as it is. The `row` is read as one document, and as several."""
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
            f"`xpos-hf check`, and try another --dtype or version of torch. To train all the same, set {_SKIP}=1."
        )


def _part_of(model: Any, tokens: Tensor) -> Any:
    """One layer of each kind, since the others use the same kernels; and only these tokens of the vocabulary."""
    config = copy.deepcopy(model.config)
    first = {kind: index for index, kind in reversed(list(enumerate(config.layer_kinds)))}
    config.update({"num_hidden_layers": len(first), "vocab_size": len(tokens), "pad_token_id": None})
    config.attention_block_size = config.attention_block_size  # The new model has no trained length to follow.
    config.update({"bos_token_id": None, "eos_token_id": None, "tie_word_embeddings": False})
    config.retention_layers = [at for at, kind in enumerate(first) if kind == "retention"] or None
    config.global_layers = [at for at, kind in enumerate(first) if kind == "global"] or None
    part = XPosForCausalLM(config).eval()
    for layer, index in zip(part.model.layers, first.values(), strict=True):
        layer.load_state_dict(model.model.layers[index].state_dict())
    for own, whole in ((part.model.embed_tokens, model.model.embed_tokens), (part.lm_head, model.lm_head)):
        own.load_state_dict({"weight": whole.weight[tokens]})
    return part


def _results(
    part: Any, ids: Tensor, implementation: str, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    model = copy.deepcopy(part).to(device)
    results = {}
    model.set_attn_implementation(implementation)
    matrices = {name: weight for name, weight in model.named_parameters() if weight.ndim == 2}
    for kind, period in {"a whole row": len(ids), "a packed row": max(2, len(ids) // 3)}.items():
        row = ids[None].to(device)
        positions = (torch.arange(len(ids))[None] % period).to(device)
        with torch.autocast(device.type, dtype) if dtype != torch.float32 else nullcontext():
            loss = model(row, position_ids=positions, labels=row, use_cache=False, chunked_loss=True).loss
        gradients = torch.autograd.grad(loss * 256, list(matrices.values()))  # Scaled, as for fp16.
        results[f"the loss of {kind}"] = loss.detach().cpu()
        results |= {f"the gradient of {x} for {kind}": y.cpu() for x, y in zip(matrices, gradients, strict=True)}
    return results


def _errors(results: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, float]:
    return {name: float((results[name] - value).norm() / value.norm()) for name, value in exact.items()}
