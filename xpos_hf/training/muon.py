"""Muon for the layers' matrices and AdamW for the rest, as one optimizer.

Muon is by Jordan et al. (2024), here with the scale of Liu et al. (arXiv 2502.16982), which lets both halves share a
learning rate. The update is that of `torch.optim.Muon`. But that takes one matrix at a time and always multiplies in
bf16, which most CPUs emulate.
"""

import math
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from ..errors import InputError

# Jordan's polynomial. Five rounds bring the singular values between about 0.7 and 1.2.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ROUNDS = 5

# Matrices of one shape are stacked up to this many weights for each process.
_MOST_STACKED = 2**24


class MuonFactory:
    """Builds a `Muon` from a model, as Trainer's `optimizer_cls_and_kwargs` expects of an optimizer factory."""

    def __call__(self, model: Any, args: TrainingArguments) -> "Muon":
        head = set(model.get_output_embeddings().modules())
        inner = {id(x.weight) for x in model.modules() if isinstance(x, nn.Linear) and x not in head}
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        others = [weight for weight in weights if id(weight) not in inner]
        groups: list[dict[str, Any]] = [
            {"params": [x for x in weights if id(x) in inner], "momentum": momentum_in(args.optim_args)},
            {"params": [x for x in others if x.ndim > 1]},
            {"params": [x for x in others if x.ndim < 2], "weight_decay": 0.0},
        ]
        settings = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        settings |= {"weight_decay": args.weight_decay, "fused": args.optim == "adamw_torch_fused"}
        return Muon([group for group in groups if group["params"]], **settings)


def momentum_in(optim_args: str | None) -> float:
    if not optim_args:
        return 0.95
    if (given := re.fullmatch(r"\s*momentum\s*=\s*(0|0?\.\d+)[\s,]*", optim_args, re.IGNORECASE)) is None:
        raise InputError(
            f"With Muon, training.optim_args takes only a momentum below 1, such as momentum=0.9; got {optim_args!r}."
        )
    return float(given[1])


class Muon(torch.optim.AdamW):
    """Applies Muon to the parameter groups that have a `momentum`, and AdamW to the others."""

    def __init__(self, groups: list[dict[str, Any]], **settings: Any) -> None:
        super().__init__(groups, **settings)
        # In fp16, the gradient scaler would leave it to fused AdamW to skip a step that has overflowed.
        self._step_supports_amp_scaling = False

    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        self.param_groups = [group for group in groups if "momentum" not in group]
        try:
            loss = super().step(closure)
        finally:
            self.param_groups = groups
        for group in groups:
            if "momentum" in group:
                for matrices in _stacks(weight for weight in group["params"] if weight.grad is not None):
                    self._update(matrices, group["lr"], group["momentum"], group["weight_decay"])
        return loss

    @torch.no_grad()
    def _update(self, matrices: list[Any], rate: float, momentum: float, weight_decay: float) -> None:
        directions = []
        for weight in matrices:
            state = self.state[weight]
            if not state:  # AdamW loads no state that lacks a step.
                state.update(momentum_buffer=torch.zeros_like(weight), step=torch.zeros(()))
            average = state["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
            directions.append(weight.grad.lerp(average, momentum))  # Nesterov's look-ahead.
        like_adamw = 0.2 * math.sqrt(max(matrices[0].shape))
        stack = torch.stack(directions)
        updates = _orthogonalize_sharded(stack) if hasattr(stack, "placements") else orthogonalize(stack)
        for weight, update in zip(matrices, updates.unbind(), strict=True):
            weight.mul_(1 - rate * weight_decay).add_(update, alpha=-rate * like_adamw)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of `[count, rows, columns]` near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:  # The smaller Gram matrix is cheaper.
        return orthogonalize(matrices.mT).mT
    result = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if result.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        result = result.bfloat16()
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(_ROUNDS):
        gram = result @ result.mT
        result = torch.baddbmm(result, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), result, beta=linear)
    return result


def _stacks(matrices: Iterable[Tensor]) -> list[list[Tensor]]:
    alike: dict[Any, list[Tensor]] = {}
    for matrix in matrices:
        alike.setdefault((matrix.shape, matrix.device), []).append(matrix)
    sized = ((group, max(1, _MOST_STACKED // group[0].numel()) * _sharers(group[0])) for group in alike.values())
    return [group[start : start + size] for group, size in sized for start in range(0, len(group), size)]


def _sharers(matrix: Any) -> int:
    """Return the number of processes over which FSDP has sharded a matrix's rows."""
    placements = enumerate(getattr(matrix, "placements", ()))
    return math.prod(matrix.device_mesh.size(axis) for axis, placement in placements if placement.is_shard())


def _orthogonalize_sharded(stack: Any) -> Any:
    """Orthogonalize matrices that are sharded by row, by resharding so that each process holds some whole ones."""
    from torch.distributed.tensor import DTensor, Shard  # Not every build of torch has it.

    mesh = stack.device_mesh
    by_matrix = [Shard(0) if x.is_shard() else x for x in stack.placements]
    own = orthogonalize(stack.redistribute(mesh, by_matrix).to_local()).contiguous()
    updates = DTensor.from_local(own, mesh, by_matrix, shape=stack.shape, stride=stack.stride())
    return updates.redistribute(mesh, stack.placements)
