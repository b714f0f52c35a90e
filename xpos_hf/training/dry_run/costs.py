"""Estimating the compute and memory that training needs from the model's shape, and describing the hardware."""

import os
from typing import Any

import torch
from transformers import TrainingArguments

from ...model.loss import chunk_tokens
from ...support.devices import device_name
from ..distributed.backends import shards_of


def flops_per_token(model: Any, row_length: int) -> float:
    """Return the FLOPs per token of the matrix products in a forward and a backward pass.

    Masked attention scores and recomputed activations are not counted.
    """
    config = model.config
    table = model.get_input_embeddings().weight
    matrices = [x for x in model.parameters() if x.ndim == 2 and (x is not table or config.tie_word_embeddings)]
    products = sum((6 if matrix.requires_grad else 4) * matrix.numel() for matrix in matrices)
    positions = torch.arange(row_length)
    size = config.attention_block_size
    visible = torch.minimum(positions, size + positions % size) if config.blockwise else positions
    by_kind = {"attention": float(visible.double().mean()) + 1, "global": (row_length + 1) / 2}
    by_kind["retention"] = config.head_dim
    keys = sum(by_kind[kind] for kind in config.layer_kinds)
    return products + 12 * config.num_attention_heads * config.head_dim * keys


def expected_bytes(model: Any, args: TrainingArguments, row_length: int, uses_muon: bool, rows: int = 0) -> float:
    """Estimate the peak memory of one device's tensors in bytes, excluding the allocator's and program's overhead.

    If `rows` is given, it replaces the per-device batch size.
    """
    config = model.config
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    head = config.vocab_size * config.hidden_size
    with_adamw = min(trained, head * (2 - config.tie_word_embeddings)) if uses_muon else trained
    shards = shards_of(args)
    weights = 4 * model.num_parameters() / shards.weights
    gradients = 4 * trained / shards.gradients
    optimizer = 4 * (trained + with_adamw) / shards.optimizer

    size = 2 if args.bf16 or args.fp16 else 4
    tokens = (rows or args.per_device_train_batch_size) * row_length
    queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    # What a layer keeps for its backward pass. The norms work in fp32.
    layer = 4 * 4 * config.hidden_size + size * (2 * config.hidden_size + 4 * config.intermediate_size)
    layer += size * 2 * (queries + keys) + config.qk_norm * (4 + size) * (queries + keys)
    layer += size * 2 * keys * (row_length > 2 * config.attention_block_size)  # Tiles hold each key twice.
    if size == 2:  # Each product keeps its own rounded copy of its input and its weights.
        layer = layer + 3 * size * config.hidden_size
        weights = weights * 1.5
    layers = config.num_hidden_layers
    checkpointed = getattr(args, "activation_checkpointing", False) or getattr(args, "gradient_checkpointing", False)
    activations = tokens * (4 * config.hidden_size * layers + layer if checkpointed else layer * layers)
    activations += tokens * size * 2 * config.intermediate_size  # Their gradients, in one layer at a time.
    if args.label_smoothing_factor:  # Trainer smooths the whole logits.
        loss = 4 * 4 * tokens * config.vocab_size
    else:
        loss = 4 * min(tokens, chunk_tokens(args.device)) * config.vocab_size + 2 * 4 * head * (trained >= head)
    # Otherwise activations are freed as gradients appear.
    overlap = args.gradient_accumulation_steps > 1 or checkpointed
    together = gradients + activations if overlap else max(gradients, activations)
    return weights + optimizer + together + loss


def device_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    has_figure = device.type == "cpu" and hasattr(os, "sysconf")
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if has_figure else None


def hardware(args: TrainingArguments) -> str:
    device = device_name(args.device)
    return f"{args.world_size} × {device}" if args.world_size > 1 else device


def precision(args: TrainingArguments) -> str:
    return "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
