"""Tiny models that react strongly to positions, and comparisons."""

import torch

from xpos_hf import XPosConfig, XPosForCausalLM

VOCAB = 50
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
}


def enlarge(model, seed=0):
    """Freshly initialised weights give almost uniform attention, under which wrong positions would pass."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.25 + ("norm" in name))
    return model.eval()


def tiny_model(seed=0, **overrides):
    """Blocks of 4 tokens."""
    return enlarge(XPosForCausalLM(XPosConfig(**{**SHAPE, "training_length": 8, **overrides})), seed)


def random_ids(*shape, seed=0):
    return torch.randint(1, VOCAB, shape, generator=torch.Generator().manual_seed(seed))


def left_padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    return ids, (ids != 0).long()


def error(actual, expected):
    """The largest difference, relative to the largest expected value."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).abs().max() / expected.abs().max())


def assert_close(actual, expected, tolerance=1e-4):
    assert error(actual, expected) < tolerance


def stored_bytes(cache):
    tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values, layer.state)]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors if tensor is not None)
