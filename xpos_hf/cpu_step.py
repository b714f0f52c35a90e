"""One row's decoding step in fp32 on a CPU, with fewer operations than the layers' modules take.

Each product pushes Python and torch out of the CPU's caches, so the small operations between the products take as long
as the products do. Here the checks and views are made before the first product, and all layers write to the same
tensors. Whatever could notice that, such as a hook or an adapter, gets the modules.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .attention import XPosRMSNorm, uses_own_attention
from .layout import SingleQuery
from .linear import is_hooked, number_of_parts
from .rotation import CosSin, rotate


def can_step(layers: nn.ModuleList, forwards: Mapping[type, Any]) -> bool:
    """Whether the layers are as they were built. `forwards` holds each class of theirs, with its original method."""

    def is_untouched(module: nn.Module) -> bool:
        fields = vars(module)
        if forwards.get(type(module)) is not type(module).forward or is_hooked(module):
            return False
        for weight in fields["_parameters"].values():
            if weight is not None and not _is_plain(weight):
                return False
        return all(map(is_untouched, fields["_modules"].values()))

    return uses_own_attention() and all(map(is_untouched, layers))


def _is_plain(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.dtype is torch.float32 and weight.is_cpu and weight.is_contiguous()


class Product(NamedTuple):
    """A linear layer between two tensors, as a batch of products that the cores share."""

    weights: Tensor
    bias: Tensor | None
    source: Tensor
    target: Tensor

    def run(self, adds: bool = False) -> None:
        self.target.baddbmm_(self.weights, self.source, beta=int(adds))
        if self.bias is not None:
            self.target.add_(self.bias)


class Layer(NamedTuple):
    """A decoder layer's parts, looked up beforehand. Each norm is a weight and an epsilon."""

    attention_norm: tuple[Tensor, float]
    projections: list[Product]
    head_norms: tuple[XPosRMSNorm, XPosRMSNorm] | None
    output: Product
    mlp_norm: tuple[Tensor, float]
    expansions: list[Product]
    activation: Any
    gate: Tensor
    up: Tensor
    contraction: Product


class CpuStep:
    def __init__(self, config: Any, layout: SingleQuery, hidden_states: Tensor) -> None:
        heads, groups, head_dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        self._layout, self._hidden, self._new = layout, hidden_states[0].clone(), hidden_states.new_empty
        self._column, self._normed, self._scale = self._hidden.T, torch.empty_like(self._hidden), self._new(1, 1)
        self._one = torch.ones_like(self._scale)
        self._query, self._attended = self._new(heads, head_dim), self._new(heads, head_dim)
        self._key, self._value = self._new(groups, head_dim), self._new(1, groups, 1, head_dim)
        self._query_rotation = self._as_matrix(layout.query_cos_sin)
        self._key_rotation = self._as_matrix(layout.key_cos_sin)
        self._bias = layout.bias.view(groups, -1, layout.bias.shape[-1])  # Heads that share keys are one product.
        self._expanded: dict[int, tuple[Tensor, ...]] = {}
        self._views: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def run(self, layers: nn.ModuleList, storages: Sequence[Any]) -> Tensor:
        """The last layer's hidden states."""
        for layer, storage in zip([self._prepare(layer) for layer in layers], storages, strict=False):
            self._normalize(*layer.attention_norm)
            for product in layer.projections:
                product.run()
            self._attend(layer, storage)
            layer.output.run(adds=True)
            self._normalize(*layer.mlp_norm)
            for product in layer.expansions:
                product.run()
            torch.mul(layer.activation(layer.gate), layer.up, out=layer.gate)
            layer.contraction.run(adds=True)
        return self._hidden[None]

    def _normalize(self, weight: Tensor, eps: float) -> None:
        torch.addmm(self._one, self._hidden, self._column, beta=eps, alpha=1 / weight.shape[0], out=self._scale)
        torch.mul(self._hidden, self._scale.rsqrt_(), out=self._normed).mul_(weight)

    def _attend(self, layer: Layer, storage: Any) -> None:
        query, key, layout = self._query, self._key, self._layout
        (heads, head_dim), groups = query.shape, key.shape[0]
        if layer.head_norms is not None:
            query, key = layer.head_norms[0](query), layer.head_norms[1](key)
        keys, values = storage.update(key.mm(self._key_rotation).view_as(self._value), self._value, layout.write)
        query = query.mm(self._query_rotation).view(groups, -1, head_dim)
        scores = torch.baddbmm(self._bias, query, keys[0].mT, alpha=layout.scaling)
        weights = scores.view(heads, -1).softmax(dim=1).view_as(scores)
        torch.sum(weights.bmm(values[0]).view(heads, -1, head_dim), dim=1, out=self._attended)

    def _prepare(self, layer: Any) -> Layer:
        attention, mlp, normed = layer.self_attn, layer.mlp, self._normed
        first, second, width = layer.input_layernorm, layer.post_attention_layernorm, mlp.up_proj.weight.shape[0]
        if width not in self._expanded:  # A pruned model's layers differ.
            self._expanded[width] = self._new(2, 1, width).unbind()
        gate, up = self._expanded[width]
        projected = (attention.q_proj, self._query), (attention.k_proj, self._key), (attention.v_proj, self._value)
        return Layer(
            attention_norm=(first.weight, first.eps),
            projections=[self._product(linear, normed, target) for linear, target in projected],
            head_norms=(attention.q_norm, attention.k_norm) if attention.qk_norm else None,
            output=self._product(attention.o_proj, self._attended, self._hidden),
            mlp_norm=(second.weight, second.eps),
            expansions=[self._product(mlp.gate_proj, normed, gate), self._product(mlp.up_proj, normed, up)],
            activation=mlp.act_fn.forward,
            gate=gate,
            up=up,
            contraction=self._product(mlp.down_proj, gate, self._hidden),
        )

    def _product(self, linear: nn.Module, source: Tensor, target: Tensor) -> Product:
        parameters = vars(linear)["_parameters"]
        weight, bias = parameters["weight"], parameters["bias"]
        if (views := self._views.get((id(source), id(target)))) is None:
            parts, width = number_of_parts(weight), source.numel()
            views = source.as_strided((parts, width, 1), (0, 1, width)), target.view(parts, -1, 1)
            self._views[id(source), id(target)] = views
        parts, width, _ = views[0].shape
        return Product(weight.view(parts, -1, width), None if bias is None else bias.view(parts, -1, 1), *views)

    def _as_matrix(self, cos_sin: CosSin) -> Tensor:
        """`[head_dim, rotations · head_dim]`, whose one product does the several operations of `rotate`."""
        identity = self._new(self._key.shape[1]).fill_(1).diag()
        return rotate(identity[None, None], cos_sin)[0].transpose(0, 1).flatten(1)
