"""The model in float64, pair by pair from the formulas in docs/method.md. It shares no code with the package."""

import cmath
import math
from itertools import pairwise
from typing import NamedTuple

import torch
from helpers import assert_close


class Change(NamedTuple):
    """Those of docs/guides/changing-the-model.md. Its output gate applies wherever the weights have one."""

    zeta: float | None = None
    score_cap: float | None = None


UNCHANGED = Change()


def documents_of(positions):
    """A position that does not increase starts a new document."""
    documents = [0]
    for earlier, later in pairwise(positions):
        documents.append(documents[-1] + (later <= earlier))
    return documents


def attention_offset(config, m, n):
    """The offset at which the query at m sees the key at n of its own document, or None."""
    size = config.attention_block_size
    if n > m:
        return None
    if not config.blockwise or m // size - n // size <= 1:
        return m - n
    return size + m % size - n if n < config.num_sink_tokens else None


def dropped_offset(config, m, n):
    """The offset at which the query at m may fetch the key at n of its own document, or None."""
    size = config.attention_block_size
    return 2 * size - 1 - n % size if m // size - n // size >= 2 and n >= config.num_sink_tokens else None


def looking_back(config, length, first_wanted, cached=0):
    """The indices of the tokens that look back in a call that follows `cached` tokens."""
    return range(max(first_wanted - config.attention_block_size, cached), length)


def pair_factor(config, scheme, i, t, zeta=None):
    if scheme == "alibi":
        return 1
    d = config.head_dim
    theta = config.rope_parameters["rope_theta"] ** (-2 * i / d)
    zeta = zeta or (2 * i / d + config.xpos_gamma) / (1 + config.xpos_gamma) if scheme == "xpos" else 1
    return cmath.exp(1j * t * theta) * zeta ** (t / config.xpos_scale_base)


def scores(config, scheme, q, k, offsets, zeta=None):
    """[heads, queries, keys], from q and k of [seq, heads, head_dim]. Hidden pairs are scored at offset 0."""
    half = config.head_dim // 2
    factors = [[[pair_factor(config, scheme, i, t or 0, zeta) for i in range(half)] for t in row] for row in offsets]
    q, k = torch.complex(q[..., :half], q[..., half:]), torch.complex(k[..., :half], k[..., half:])
    products = torch.einsum("mhi,nhi,mni->hmn", q, k.conj(), torch.tensor(factors, dtype=torch.complex128))
    return products.real / math.sqrt(config.head_dim)


def rms_norm(x, eps):
    return x / (x.pow(2).mean(-1, keepdim=True) + eps).sqrt()


def forward(config, weights, ids, positions=None, record=None, looks_back=None, change=UNCHANGED):
    """Logits of one row of real tokens.

    `record` collects each attention layer's scores, -inf where hidden. `looks_back` holds indices; by default all.
    """
    positions = list(range(len(ids))) if positions is None else [int(position) for position in positions]
    tokens = list(zip(positions, documents_of(positions), strict=True))
    heads, eps = config.num_attention_heads, config.rms_norm_eps

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def in_heads(x, size):
        x = x.view(len(ids), -1, size)
        return x.repeat_interleave(heads * config.head_dim // size // x.shape[1], dim=1)

    def offset_table(rule):
        offsets = [[rule(m, n) if ours == theirs else None for n, theirs in tokens] for m, ours in tokens]
        visible = torch.tensor([[t is not None for t in row] for row in offsets])
        return offsets, visible, torch.tensor([[t or 0 for t in row] for row in offsets], dtype=torch.float64)

    def attention_scores(q, k, rule):
        offsets, visible, t = offset_table(lambda m, n: rule(config, m, n))
        score = scores(config, config.position_embedding_type, q, k, offsets, change.zeta)
        if config.position_embedding_type == "alibi":
            score = score - torch.stack([t * 2 ** (-8 * (h + 1) / heads) for h in range(heads)])
        return score.masked_fill(~visible, -math.inf)

    x = weights["model.embed_tokens.weight"][ids]
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        normed = rms_norm(x, eps) * weights[f"{layer}.input_layernorm.weight"]
        is_global = index in (config.global_layers or [])
        size = config.global_head_dim if is_global else config.head_dim
        q, k, v = (in_heads(linear(normed, f"{layer}.self_attn.{name}_proj"), size) for name in "qkv")
        if config.qk_norm or (is_global and config.global_key_shift):
            q = rms_norm(q, eps) * weights[f"{layer}.self_attn.q_norm.weight"]
            k = rms_norm(k, eps) * weights[f"{layer}.self_attn.k_norm.weight"]

        if index in (config.retention_layers or []):
            offsets, visible, t = offset_table(lambda m, n: m - n if n <= m else None)
            decay = torch.stack([(1 - 2 ** (-5 - h)) ** t for h in range(heads)])
            mixed = torch.einsum("hmn,nhd->mhd", scores(config, "rope", q, k, offsets) * decay * visible, v)
            gate = torch.nn.functional.silu(linear(normed, f"{layer}.self_attn.g_proj"))
            mixed = gate * rms_norm(mixed, eps).flatten(1)
        else:
            if is_global:
                if config.global_key_shift:
                    k = torch.stack([k[n - 1] * (n > 0 and tokens[n - 1][1] == tokens[n][1]) for n in range(len(ids))])
                _, visible, _ = offset_table(lambda m, n: m - n if n <= m else None)
                factor = torch.tensor([0.2 * math.log(m + 2) for m in positions], dtype=torch.float64)[:, None]
                score = torch.einsum("mhd,nhd->hmn", q, k) * factor / math.sqrt(size)
                score = score.masked_fill(~visible, -math.inf)
            else:
                score = attention_scores(q, k, attention_offset)
            if config.lookback_keys:
                dropped = attention_scores(q, k, dropped_offset)
                fetched = dropped.argsort(dim=-1, descending=True).argsort(dim=-1) < config.lookback_keys
                fetched &= torch.tensor([looks_back is None or m in looks_back for m in range(len(ids))])[:, None]
                score = torch.where(fetched & dropped.isfinite(), dropped, score)
            if cap := change.score_cap:
                score = score.where(score.isinf(), cap * (score / cap).tanh())
            if record is not None:
                record.append(score)
            mixed = torch.einsum("hmn,nhd->mhd", score.softmax(-1), v).flatten(1)

        output = linear(mixed, f"{layer}.self_attn.o_proj")
        if f"{layer}.self_attn.gate.weight" in weights:
            output = output * linear(normed, f"{layer}.self_attn.gate").sigmoid()
        x = x + output
        normed = rms_norm(x, eps) * weights[f"{layer}.post_attention_layernorm.weight"]
        gated = torch.nn.functional.silu(linear(normed, f"{layer}.mlp.gate_proj"))
        x = x + linear(gated * linear(normed, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj")

    head = weights["model.embed_tokens.weight" if config.tie_word_embeddings else "lm_head.weight"]
    return (rms_norm(x, eps) * weights["model.norm.weight"]) @ head.T


def weights_of(model):
    return {name: weight.detach().double().cpu().requires_grad_() for name, weight in model.named_parameters()}


def logits(model, ids, positions=None, record=None, looks_back=None, change=UNCHANGED):
    with torch.no_grad():
        return forward(model.config, weights_of(model), ids.cpu(), positions, record, looks_back, change)


def assert_matches(model, ids, positions=None, change=UNCHANGED):
    """Logits and every gradient, within 1e-4 of the largest value of each."""
    weights = weights_of(model)
    expected = forward(model.config, weights, ids, positions, change=change)
    direction = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    (expected * direction).sum().backward()
    for use_cache in (False, True):
        model.zero_grad()
        actual = model(ids[None], position_ids=positions, use_cache=use_cache).logits[0]
        (actual * direction).sum().backward()
        assert_close(actual, expected)
        for name, weight in model.named_parameters():
            assert_close(weight.grad, weights[name].grad)
