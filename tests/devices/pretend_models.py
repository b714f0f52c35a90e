"""Models and fixtures for the tests on pretend GPUs. It is loaded as a plugin of pytest, in their own process."""

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from helpers import spied_varlen, tiny_model
from pretend import pretending
from torch.nn.attention.bias import CausalBias

from xpos_hf.model import attention_kernels, loss, varlen_kernel

GPU, SECOND = torch.device("gpu:0"), torch.device("gpu:1")
KINDS = [
    {"num_sink_tokens": 2, "tie_word_embeddings": True},
    {"position_embedding_type": "alibi"},
    {"lookback_keys": 2},
    {"retention_layers": [1]},
    {"global_layers": [1]},
    {"blockwise": False},
]


@pytest.fixture(autouse=True)
def devices(monkeypatch):
    monkeypatch.setattr(loss, "is_plain_linear", lambda _: True)  # It would take a pretend weight for a quantized one.
    with pretending():
        yield


@pytest.fixture
def varlen():
    """Records the calls of the varlen kernel, which has not been self-checked yet."""
    varlen_kernel._passes_self_check.cache_clear()
    with spied_varlen() as kernel:
        yield kernel


@pytest.fixture
def card(monkeypatch, varlen):
    """Chooses the generation of NVIDIA card that the pretend ones pass for. With 0 they are of another make."""
    monkeypatch.setattr(attention_kernels, "has_flash_attention", lambda: True)
    return lambda number: monkeypatch.setattr(
        attention_kernels, "nvidia_generation", lambda x: number * (x.type == "gpu")
    )


@pytest.fixture
def calls(monkeypatch):
    """What reaches `scaled_dot_product_attention` on a device."""
    kernel, noted = torch.nn.functional.scaled_dot_product_attention, []

    def attention(query, key, value, attn_mask, **options):
        noted.extend([{"query": query, "key": key, "value": value, "mask": attn_mask} | options] * (not query.is_cpu))
        if isinstance(attn_mask, CausalBias):  # It would not know this function for the one that it replaces.
            attn_mask = attn_mask._materialize(query.device).float().log().to(query.dtype)
        return kernel(query, key, value, attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    return noted


def spread(model, count):
    """As `device_map` does: the second layer and what follows it go to the second device."""
    model.to(GPU)
    for module in (model.model.layers[1], model.model.norm, model.lm_head) if count == 2 else ():
        add_hook_to_module(module.to(SECOND), AlignDevicesHook(SECOND, skip_keys=model._skip_keys_device_placement))
    if count == 2:
        add_hook_to_module(model, AlignDevicesHook(io_same_device=True, skip_keys=model._skip_keys_device_placement))
    return model


def pair(count, **fields):
    fields |= {"tie_word_embeddings": False} if count == 2 else {}
    return tiny_model(**fields), spread(tiny_model(**fields), count)


def moved(inputs):
    return {name: x.to(GPU) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}
