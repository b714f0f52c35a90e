"""The language-modelling loss, a chunk of tokens at a time, so that a batch's logits never exist at once."""

from typing import Any

import torch
from torch import Tensor, nn

from .attention_kernels import autocast_dtype
from .compat import is_plain_linear

_IGNORED = -100


def chunk_tokens(device: torch.device) -> int:
    """The number of tokens in a chunk. With fewer, loading the head's weights and gradient would take much time."""
    return 2048 if device.type == "cuda" else 512


def loss_in_chunks(
    head: nn.Module,
    states: Tensor,
    labels: Tensor,
    reduction: str = "mean",
    shift_labels: Tensor | None = None,
    ignore_index: int = _IGNORED,
    num_items_in_batch: Tensor | int | None = None,
    **kwargs: object,
) -> Tensor:
    """Transformers' causal loss of `head(states)`, with the same options."""
    targets = shift_labels
    if targets is None:
        targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = targets.to(states.device).masked_fill(targets.to(states.device) == ignore_index, _IGNORED)
    if reduction == "none":
        return token_losses(head, states, targets)
    count = (targets != _IGNORED).sum() if num_items_in_batch is None else num_items_in_batch
    total = _total_loss(head, states.flatten(0, -2), targets.flatten())
    return total / (count.to(states.device) if isinstance(count, Tensor) else count)


def token_losses(head: nn.Module, states: Tensor, targets: Tensor) -> Tensor:
    """Each token's loss, in the shape of `targets` and in at least fp32."""
    size = chunk_tokens(states.device)
    chunks = zip(states.flatten(0, -2).split(size), targets.flatten().split(size), strict=True)
    losses = []
    for chunk, wanted in chunks:
        logits = _upcast(head(chunk))
        losses.append(nn.functional.cross_entropy(logits, wanted.to(logits.device), reduction="none"))
    return torch.cat(losses).view_as(targets).to(states.device)


def _total_loss(head: nn.Module, states: Tensor, targets: Tensor) -> Tensor:
    if not (torch.is_grad_enabled() and is_plain_linear(head)):
        return token_losses(head, states, targets).sum()  # An adapter, a quantizer or a hook has to be called.
    return _LossWithGradients.apply(states, head.weight, targets, autocast_dtype(states) or states.dtype)


class _LossWithGradients(torch.autograd.Function):
    """The summed loss. Each chunk's gradients are taken while its logits are at hand, so nothing is computed twice.

    Torch's `linear_cross_entropy` is new in 2.13, ignores autocast, and rounds the loss to its inputs' dtype.
    """

    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
        matrix = weight.to(dtype)
        total = _upcast(states.new_zeros(()))
        state_gradients = []
        weight_gradient = torch.zeros_like(weight, dtype=total.dtype) if context.needs_input_grad[1] else None
        size = chunk_tokens(states.device)
        for chunk, wanted in zip(states.to(dtype).split(size), targets.split(size), strict=True):
            scores = (chunk @ matrix.T).log_softmax(dim=1, dtype=total.dtype)
            total = total + nn.functional.nll_loss(scores, wanted, reduction="sum")
            counts = (wanted != _IGNORED)[:, None]
            at = wanted.clamp(min=0)[:, None]
            errors = scores.exp_().scatter_add_(1, at, scores.new_full(at.shape, -1)).to(dtype)
            state_gradients.append(errors @ matrix * counts)
            if weight_gradient is not None:
                weight_gradient += errors.T @ (chunk * counts)
        context.save_for_backward(torch.cat(state_gradients), weight_gradient)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if part is None else _upcast(part) * scale for part in context.saved_tensors), None, None


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
