"""Whether a model still computes what the graphs do. They are compiled from the package's code and the config, and
would pass over anything that the user has done to the model since: a hook, an adapter, a subclass or a patch."""

from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from ...model.compat import ACT2FN, STOCK_LINEAR_FORWARD
from ...model.modeling_xpos import (
    Projections,
    XPosAttention,
    XPosDecoderLayer,
    XPosForCausalLM,
    XPosMLP,
    XPosModel,
    XPosRMSNorm,
)
from ..linear import CpuLinear
from ..mixed import MixedEmbedding, MixedLinear
from .graphs import LAYER_FIELDS, Shape

_ACTIVATIONS = ("silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "relu2")
_STANDS_FOR: dict[type, type] = {CpuLinear: nn.Linear, MixedLinear: nn.Linear, MixedEmbedding: nn.Embedding}

_CLASSES = XPosForCausalLM, XPosModel, XPosDecoderLayer, XPosAttention, Projections, XPosMLP, XPosRMSNorm
_METHODS = [(kind, name) for kind in _CLASSES for name, value in vars(kind).items() if callable(value)]
_METHODS += [(type(ACT2FN[name]), "forward") for name in _ACTIVATIONS]
_STOCK_METHODS = [getattr(kind, name) for kind, name in _METHODS]

# Torch has no public list of hooks, and its iterators over modules and weights are too slow for every step.
_HOOKS = attrgetter("_forward_hooks", "_forward_pre_hooks")
_MEMBERS = attrgetter("_modules", "_parameters")
_GLOBAL_HOOKS = attrgetter("_global_forward_hooks", "_global_forward_pre_hooks")(nn.modules.module)

_LAYOUT_OF_A_WEIGHT = attrgetter("dtype", "shape", "is_cpu")


class ModelParts:
    """A model's layers and then its head, each with its `Shape` and its weights. `obstacle` says why there are none."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._modules = list(model.modules())[1:]
        self._weights = list(model.parameters())
        self._norms = [module for module in self._modules if isinstance(module, XPosRMSNorm)]
        self._tables = [table for module in self._modules for table in (vars(module), *_HOOKS(module))]
        self._members = [table for module in (model, *self._modules) for table in _MEMBERS(module)]
        self._signs = self._read_signs()
        self.shapes: list[Shape] = []
        self.weights: list[list[Tensor]] = []
        self.obstacle = _obstacle_in_settings(model) or self._find_parts(model)

    def are_current(self) -> bool:
        return self._signs == self._read_signs()

    def _read_signs(self) -> list[object]:
        """This runs at every step, so all its loops are in C. An `id` is not reused, since its object is held here."""
        return [
            [getattr(kind, name) for kind, name in _METHODS],
            nn.Linear.forward,
            _obstacle_in_settings(self._model),
            list(map(len, (*_GLOBAL_HOOKS, *self._tables))),
            list(map(type, self._modules)),
            list(map(id, chain.from_iterable(map(dict.values, self._members)))),
            list(map(attrgetter("eps"), self._norms)),
            list(map(_LAYOUT_OF_A_WEIGHT, self._weights)),
            list(map(Tensor.is_contiguous, self._weights)),
        ]

    def _find_parts(self, model: Any) -> str | None:
        config = model.config
        decoder = model.model
        if self._signs[:2] != [_STOCK_METHODS, STOCK_LINEAR_FORWARD]:
            return "the code of its layers has been patched"
        if any(_GLOBAL_HOOKS) or any(any(_HOOKS(module)) or _has_own_methods(module) for module in self._modules):
            return "its layers have hooks"
        if not all(type(x) is nn.Parameter and x.is_cpu and x.is_contiguous() for x in self._weights):
            return "its weights are quantized, or are not all on the CPU"
        if any(x.dtype is not torch.float32 for x in self._weights if x.ndim == 1 and x.numel()):
            return "it computes neither in float32 nor in mixed precision"
        embeds = (
            _kind(decoder.embed_tokens) is nn.Embedding and decoder.embed_tokens.weight.shape[1] == config.hidden_size
        )
        if not embeds or len(decoder.layers) != len(config.layer_kinds):
            return "its modules have been changed"

        parts = [
            (layer, (*LAYER_FIELDS, *("global_head_dim", "global_key_shift") * (kind == "global")))
            for layer, kind in zip(decoder.layers, config.layer_kinds, strict=True)
        ]
        parts.append((nn.Sequential(decoder.norm, model.lm_head), (*LAYER_FIELDS, "vocab_size")))
        expected = {}
        for module, fields in parts:
            weights = list(module.parameters())
            settings = tuple((name, getattr(config, name)) for name in fields)
            shape = Shape("vocab_size" in fields, settings, tuple(str(x.dtype).removeprefix("torch.") for x in weights))
            if shape not in expected:
                expected[shape] = _outline(shape.module())
            if _outline(module) != expected[shape]:
                return "it has adapters, or its modules have been changed"
            self.shapes.append(shape)
            self.weights.append(weights)
        return None


def _obstacle_in_settings(model: Any) -> str | None:
    config = model.config
    if type(model) is not XPosForCausalLM or type(model.model) is not XPosModel:
        return "its class is not the package's own XPosForCausalLM"
    obstacles = {
        "it has retention layers": config.retention_layers,
        "it uses look-back": config.lookback_keys,
        "it uses ALiBi": config.position_embedding_type == "alibi",
        "it uses full attention": not config.blockwise,
        f"its activation function is {config.hidden_act}": config.hidden_act not in _ACTIVATIONS,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _has_own_methods(module: nn.Module) -> bool:
    """Such as the `forward` that Accelerate sets on an instance, or the call that `module.compile()` sets."""
    return any(callable(value) and hasattr(type(module), name) for name, value in vars(module).items())


def _kind(module: nn.Module) -> type:
    return _STANDS_FOR.get(type(module), type(module))


def _outline(module: nn.Module) -> list[object]:
    """All that decides what a layer computes, apart from its weights' values."""
    modules = [(name, _kind(x), getattr(x, "eps", None)) for name, x in module.named_modules(remove_duplicate=False)]
    return [*modules, *((name, weight.shape) for name, weight in module.named_parameters())]
