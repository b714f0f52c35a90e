"""Everything that the model takes from Transformers, and its workarounds for Transformers and torch.

Published checkpoints hold this code, and one moved import would stop them all from loading. So small helpers are
written out here. `pretrained.py` and `generation.py` override the private hooks that every custom model has to.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention.bias import CausalBias

_VERSION = tuple(int(part) for part in transformers.__version__.split(".")[:2])
TRANSFORMERS_IS_NEWER = _VERSION > (5, 27)
VERSION_ADVICE = (
    f"This xPos code works with Transformers 5.24 to 5.27, and {transformers.__version__} is installed. Run `pip "
    "install 'transformers>=5.24,<5.28'`. Or, for a newer Transformers, install the newest xpos-hf and import it "
    "before loading the model: the package's code then takes the place of the code in the checkpoint."
)
if _VERSION < (5, 24):
    raise ImportError(VERSION_ADVICE)

try:
    from transformers import (  # noqa: F401
        ROPE_INIT_FUNCTIONS,
        AttentionInterface,
        Cache,
        GenerationConfig,
        GenerationMixin,
        GradientCheckpointingLayer,
        PreTrainedConfig,
        PreTrainedModel,
        modeling_layers,
        modeling_outputs,
    )
    from transformers.activations import ACT2FN  # noqa: F401
    from transformers.dynamic_module_utils import get_class_from_dynamic_module  # noqa: F401
except ImportError as error:
    raise ImportError(f"{error}. {VERSION_ADVICE}") from error

STOCK_LINEAR_FORWARD = nn.Linear.forward


@contextmanager
def version_advice() -> Iterator[None]:
    """Add advice on versions to the errors that a newer, untested Transformers is likely to cause."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        if not TRANSFORMERS_IS_NEWER or VERSION_ADVICE in str(error):
            raise
        raise type(error)(f"{error}. {VERSION_ADVICE}") from error


def model_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a `forward` to accept `past_key_values` and `return_dict`, and to leave the cache unchanged on error."""

    @functools.wraps(forward)
    def wrapper(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if (old_name := kwargs.pop("past_key_values", None)) is not None and kwargs.get("cache") is None:
            kwargs["cache"] = old_name
        return_dict = kwargs.pop("return_dict", None)
        cache = args[3] if len(args) > 3 else kwargs.get("cache")
        with version_advice(), nullcontext() if cache is None else checked_cache(cache).transaction():
            output = forward(self, *args, **kwargs)
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    return wrapper


def checked_cache(cache: Cache) -> Cache:
    # A checkpoint's own copy of XPosCache is another class, so isinstance will not do.
    if not hasattr(cache, "history_for"):
        raise ValueError(
            f"xPos models cannot use a {type(cache).__name__}. Leave the cache out, or pass an XPosCache: one that "
            "the model returned, or XPosCache(model.config). Prefix tuning is not supported; use LoRA."
        )
    return cache


def slice_logits_to_keep(hidden_states: Tensor, kept: int | Tensor) -> Tensor:
    """The last `kept` tokens; or, given a tensor, those at its indices or where its 2D mask is true."""
    if isinstance(kept, Tensor) and kept.ndim == 2:
        return hidden_states[kept] if kept.dtype == torch.bool else hidden_states.take_along_dim(kept[..., None], 1)
    return hidden_states[:, slice(-kept, None) if isinstance(kept, int) else kept]


def selected_hidden_states(asked: bool | int | list[int] | None, count: int) -> list[int]:
    """The indices that `output_hidden_states` asks for."""
    if asked is None or isinstance(asked, bool):
        return list(range(count)) if asked else []
    return [index % count for index in ([asked] if isinstance(asked, int) else asked) if -count <= index < count]


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether calling the layer would do nothing but multiply by its weight. Torch has no public list of hooks."""
    if type(layer) is not nn.Linear or type(layer.weight) is not nn.Parameter or layer.bias is not None:
        return False
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    is_hooked = any(getattr(layer, kind) or getattr(nn.modules.module, f"_global{kind}") for kind in kinds)
    return not is_hooked and "forward" not in vars(layer) and nn.Linear.forward is STOCK_LINEAR_FORWARD


class LowerRightBias(CausalBias):
    """What `causal_lower_right` returns, without the unused tensor of `[2, queries, keys]` that it allocates."""

    def __new__(cls, *args: object) -> "LowerRightBias":
        # The public `as_subclass` fails under a dispatch mode, such as FlopCounterMode.
        return Tensor._make_subclass(cls, torch.empty(0, device="cpu"))  # noqa: SLF001


def register_classes(model_type: str, classes: dict[str, type[PreTrainedModel]]) -> None:
    """Make the classes known in the two places that Transformers' public `register` methods do not reach."""
    for auto_class, model in classes.items():
        model.register_for_auto_class(auto_class)
        # Trainer shifts labels for label smoothing, and pipelines accept a model, only if this table has its name.
        with suppress(AttributeError):
            getattr(transformers, auto_class)._model_mapping._model_mapping[model_type] = model.__name__
    # `transformers serve` loads `getattr(transformers, config.architectures[0])`, and has no hook for other classes.
    # It uses the auto class only for a config without `architectures`, which vLLM and the Hub need.
    if server := sys.modules.get("transformers.cli.serving.model_manager"):
        server.transformers.XPosForCausalLM = transformers.AutoModelForCausalLM


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Whether `torch.export` is tracing.

    This is evaluated outside the graph, since inside it torch 2.11 also returns `True` under `torch.compile`.
    """
    return torch.compiler.is_exporting()


def symbolic_int(value: Tensor) -> int:
    """A tensor's value as a size in a compiled graph. Without `fullgraph=True`, `item()` would break the graph."""
    count = value.item() if is_exporting() else torch.ops.xpos.count(value)
    torch._check(count > 0)
    return count  # type: ignore[return-value]


def _traced_count(value: Tensor) -> torch.SymInt:
    context = torch.library.get_ctx()
    shapes = getattr(context, "_shape_env", None)  # The public `new_dynamic_size` also needs `fullgraph=True`.
    return context.new_dynamic_size() if shapes is None else shapes.create_unbacked_symint()


if not hasattr(torch.ops.xpos, "count"):  # Each loaded checkpoint brings its own copy of this file.
    torch.library.define("xpos::count", "(Tensor value) -> SymInt", tags=(torch.Tag.cudagraph_unsafe,))
    torch.library.impl("xpos::count", "CompositeExplicitAutograd", lambda value: int(value))
    torch.library.register_fake("xpos::count", _traced_count)
