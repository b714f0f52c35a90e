"""What the model imports from Transformers, and the private parts of it and of torch that it relies on.

Published checkpoints hold this code, and one moved import would stop them all from loading. So small helpers are
written out here. The other private hooks are in `generation.py`.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from .configuration_xpos import TRANSFORMERS_IS_NEWER, VERSION_ADVICE, check_choice
from .saving import save_code, save_code_beside, without_code

try:
    from transformers import (  # noqa: F401
        ROPE_INIT_FUNCTIONS,
        AttentionInterface,
        Cache,
        GenerationMixin,
        GradientCheckpointingLayer,
        PreTrainedModel,
        modeling_outputs,
    )
    from transformers.activations import ACT2FN  # noqa: F401
except ImportError as error:
    raise ImportError(f"{error}. {VERSION_ADVICE}") from error

STOCK_LINEAR_FORWARD = nn.Linear.forward


@contextmanager
def version_advice() -> Iterator[None]:
    """With an untested Transformers, these errors most likely mean that one of its parts has moved."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        if not TRANSFORMERS_IS_NEWER or VERSION_ADVICE in str(error):
            raise
        raise type(error)(f"{error}. {VERSION_ADVICE}") from error


class ModelWithCode(PreTrainedModel):
    """Saves its code with its weights, and knows attention implementations of its own."""

    saves_code_beside_checkpoints = True

    def save_pretrained(self, save_directory: Any, is_main_process: bool = True, *args: Any, **kwargs: Any) -> None:
        folder = Path(save_directory)
        if self.should_save_on_this_rank(is_main_process) and not folder.is_file():
            save_code(folder)
            if self.saves_code_beside_checkpoints and "state_dict" in kwargs:  # As Trainer saves.
                save_code_beside(folder)
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)

    @classmethod
    def is_remote_code(cls) -> bool:
        """Transformers copies the file of such a class. That suits a user's subclass, but not ours or FSDP's."""
        return not cls.__module__.startswith((f"{__package__}.", "torch."))

    def attention_implementation(self) -> str:
        return self._check_and_adjust_attn_implementation(self.config._attn_implementation)

    def _check_and_adjust_attn_implementation(self, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        """The stock check would take any registered name, or fetch a kernel from the Hub, and we would ignore it."""
        config = self.config
        name = attn_implementation or ("eager" if config.output_attentions else "xpos_blockwise")
        check_choice("attn_implementation", name, ("xpos_blockwise", "sdpa", "eager", "xpos_varlen"))
        needs_a_mask = config.position_embedding_type == "alibi" or not config.blockwise or config.attention_dropout
        if name == "xpos_varlen" and needs_a_mask:
            raise ValueError("attn_implementation='xpos_varlen' has no ALiBi, full attention or attention dropout.")
        return name

    def _get_files_timestamps(self, working_dir: Any) -> dict[str, float]:
        return without_code(super()._get_files_timestamps(working_dir), Path(working_dir))


def model_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Honour `past_key_values` and `return_dict`, and leave the caller's cache as it was if `forward` fails."""

    @functools.wraps(forward)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (old_name := kwargs.pop("past_key_values", None)) is not None and kwargs.get("cache") is None:
            kwargs["cache"] = old_name
        return_dict = kwargs.pop("return_dict", None)
        cache = args[3] if len(args) > 3 else kwargs.get("cache")
        with version_advice(), nullcontext() if cache is None else checked_cache(cache).transaction():
            output = forward(self, *args, **kwargs)
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    return wrapper


def checked_cache(cache: Any) -> Any:
    # A checkpoint's own copy of XPosCache is another class, so isinstance will not do.
    if not hasattr(cache, "history_for"):
        raise ValueError(
            f"xPos models cannot use a {type(cache).__name__}. Leave the cache out, or pass an XPosCache: one that "
            "the model returned, or XPosCache(model.config). Prefix tuning is not supported; use LoRA."
        )
    return cache


def slice_logits_to_keep(hidden_states: Tensor, kept: int | Tensor) -> Tensor:
    """The last so many columns, or those at the given indices, or those where a 2D mask is true."""
    if isinstance(kept, Tensor) and kept.ndim == 2:
        return hidden_states[kept] if kept.dtype == torch.bool else hidden_states.take_along_dim(kept[..., None], 1)
    return hidden_states[:, slice(-kept, None) if isinstance(kept, int) else kept]


def selected_hidden_states(asked: bool | int | list[int] | None, count: int) -> list[int]:
    """The indices that `output_hidden_states` asks for."""
    if asked is None or isinstance(asked, bool):
        return list(range(count)) if asked else []
    return [index % count for index in ([asked] if isinstance(asked, int) else asked) if -count <= index < count]


def attention_function(name: str, function: Callable[..., Any]) -> Callable[[], Callable[..., Any]]:
    """Register `function`, and return a look-up of whatever a user may have registered in its place.

    Each loaded checkpoint brings its own copy of the function, which knows only that checkpoint's layouts.
    """
    registry = AttentionInterface()
    if name not in registry:
        AttentionInterface.register(name, function)

    def look_up() -> Callable[..., Any]:
        found = registry[name]
        return function if getattr(found, "__name__", "") == function.__name__ else found

    return look_up


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether calling the layer would do nothing but multiply by its weight. Torch has no public list of hooks."""
    if type(layer) is not nn.Linear or type(layer.weight) is not nn.Parameter or layer.bias is not None:
        return False
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    is_hooked = any(getattr(layer, kind) or getattr(nn.modules.module, f"_global{kind}") for kind in kinds)
    return not is_hooked and "forward" not in vars(layer) and nn.Linear.forward is STOCK_LINEAR_FORWARD


def register_classes(model_type: str, classes: dict[str, Any]) -> None:
    """Trainer shifts labels for smoothing, and pipelines accept a model, only if a table of names holds its class."""
    for auto_class, model in classes.items():
        model.register_for_auto_class(auto_class)
        with suppress(AttributeError):
            getattr(transformers, auto_class)._model_mapping._model_mapping[model_type] = model.__name__


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Asked from outside the graph: inside, torch 2.11 says yes to `torch.compile` too."""
    return torch.compiler.is_exporting()


def mark_static_address(tensor: Tensor) -> None:
    """Tell CUDA graphs that the tensor stays where it is. There is no public way."""
    if not torch.compiler.is_compiling():
        torch._dynamo.mark_static_address(tensor)


def symbolic_int(value: Tensor) -> int:
    """`item()` would break the graph, unless it was compiled with `fullgraph=True`. An operator of our own does not."""
    count = value.item() if is_exporting() else torch.ops.xpos.count(value)
    torch._check(count > 0)
    return count  # type: ignore[return-value]


def _traced_count(value: Tensor) -> Any:
    context = torch.library.get_ctx()
    shapes = getattr(context, "_shape_env", None)  # The public way, too, asks for `fullgraph=True`.
    return context.new_dynamic_size() if shapes is None else shapes.create_unbacked_symint()


if not hasattr(torch.ops.xpos, "count"):  # Each loaded checkpoint brings its own copy of this file.
    torch.library.define("xpos::count", "(Tensor value) -> SymInt", tags=(torch.Tag.cudagraph_unsafe,))
    torch.library.impl("xpos::count", "CompositeExplicitAutograd", lambda value: int(value))
    torch.library.register_fake("xpos::count", _traced_count)
