"""The base class of all xPos models: building, loading and saving, with any code that the user has changed."""

import copy
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from .compat import AttentionInterface, PreTrainedModel, get_class_from_dynamic_module, version_advice
from .configuration_xpos import XPosConfig
from .global_weights import check_state_dict, refuse_other_weights, start_queries_as_keys
from .layout_choice import BUILT_IN, attention_implementation
from .migration import migrate
from .saving import (
    AUTO_MAP,
    OUR_MODULE,
    PushesCode,
    is_ours,
    modules_in,
    save_code,
    users_code,
    was_edited_since_saving,
)
from .trained_length import TrainedLength

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token", "revision")


class XPosPreTrainedModel(PushesCode, PreTrainedModel):
    config: XPosConfig
    config_class = XPosConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    saves_code_beside_checkpoints = True
    _no_split_modules = ["XPosDecoderLayer"]
    _skip_keys_device_placement = ["cache", "past_key_values", "layout"]
    _keys_to_ignore_on_load_missing = ["trained_length"]
    _keys_to_ignore_on_load_unexpected = ["trained_length", "trained_span"]
    _supports_sdpa = True
    _can_compile_fullgraph = True

    # Once the xpos_hf package is imported, Transformers prefers its classes to a checkpoint's code. So the package puts
    # a function here that notices changed code: it returns the model as that code loads it, or None if there is none.
    load_with_changed_code: ClassVar[Callable[..., Any] | None] = None

    @version_advice()
    def __init__(self, config: XPosConfig) -> None:
        config.check_values()
        config = copy.deepcopy(config)  # Training changes it, and another model may have been built from it too.
        # The weights depend on these, so they no longer follow the other fields.
        fixed = ["head_dim", "num_key_value_heads", "xpos_scale_base"]
        fixed += ["global_head_dim", "global_key_shift"] if config.global_layers else []
        config.update({name: getattr(config, name) for name in fixed})
        super().__init__(config)
        self.register_load_state_dict_pre_hook(_complete_state_dict)

    def post_init(self) -> None:
        self.config = self.base_model.config  # A head shares its decoder's copy.
        super().post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, TrainedLength) and module.tokens is not None:
            nn.init.zeros_(module.tokens)
        attention: Any = module
        if hasattr(attention, "key_shift"):
            nn.init.ones_(attention.key_shift)
            start_queries_as_keys(attention.q_proj, attention.k_proj, attention.head_dim)

    def _adjust_missing_and_unexpected_keys(self, loading_info: Any) -> None:
        """`from_pretrained` calls this before it reports on the weights. It would only warn of a missing marker."""
        super()._adjust_missing_and_unexpected_keys(loading_info)
        refuse_other_weights(self.config, loading_info.missing_keys, loading_info.unexpected_keys)

    @classmethod
    def _from_config(cls, config: XPosConfig, **kwargs: Any) -> "XPosPreTrainedModel":
        if cls.load_with_changed_code and config.name_or_path:
            cls.load_with_changed_code(cls, config.name_or_path)  # Without trust_remote_code, it can only refuse.
        return _require_custom_classes(super()._from_config(copy.deepcopy(config), **kwargs))

    @classmethod
    def from_pretrained(cls, path: str | os.PathLike[str] | None, *args: Any, **kwargs: Any) -> Any:
        """As for any model. With `trust_remote_code=True`, code that was changed in the checkpoint runs."""
        if path and cls.load_with_changed_code and (loaded := cls.load_with_changed_code(cls, path, *args, **kwargs)):
            return loaded
        if path and kwargs.get("trust_remote_code"):
            hub = {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs}
            stored, _ = XPosConfig.get_config_dict(path, subfolder=kwargs.get("subfolder", ""), **hub)
            if reference := stored.get("auto_map", {}).get("AttentionInterface"):
                function = get_class_from_dynamic_module(reference, path, **hub)
                AttentionInterface.register(stored["attention_function"], function)
        if isinstance(places := kwargs.get("device_map"), dict):  # One that was written for Llama lacks our buffer.
            beside_norm = {x.removesuffix("norm"): places[x] for x in places.keys() & {"norm", "model.norm"}}
            kwargs["device_map"] = {f"{prefix}trained_length": place for prefix, place in beside_norm.items()} | places
        loaded = super().from_pretrained(path, *args, **kwargs)
        model = _require_custom_classes(loaded[0] if isinstance(loaded, tuple) else loaded)
        trained_length = model.base_model.trained_length
        if not model.config.trained_length and trained_length.assumed:  # The checkpoint has no such buffer.
            trained_length.grow(trained_length.assumed)
            trained_length.update_config()
        return loaded

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """As for any model. It also saves the model's code, and that of a subclass or an attention function in use."""
        config = self.config
        self.base_model.trained_length.update_config()
        name = self.attention_implementation()
        is_changed = name not in BUILT_IN or (name == "eager" and was_edited_since_saving("attention_kernels"))
        config.attention_function = name if is_changed else None
        config.custom_classes = _custom_classes(self) or None
        definitions = {"AutoConfig": type(config), self._auto_class or "AutoModel": _own_class(self)}
        definitions |= {"AttentionInterface": AttentionInterface()[name]} if name not in BUILT_IN else {}
        references, files = users_code(definitions)
        config.auto_map = AUTO_MAP | references
        folder = Path(save_directory)
        if saves := self.should_save_on_this_rank(is_main_process) and not folder.is_file():
            save_code(folder, [*files, OUR_MODULE])
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)
        # During training, Trainer pushes the folder around its checkpoints. It copies no code there, and gives a model
        # no hook to do so. Only the way that it calls this method tells that the folder is one of its checkpoints.
        is_of_trainer = "state_dict" in kwargs and re.fullmatch(r"checkpoint-\d+", folder.name)
        if saves and is_of_trainer and self.saves_code_beside_checkpoints:
            with suppress(OSError, ValueError):  # The checkpoint itself is whole.
                save_code(folder.parent, [folder / f"{module}.py" for module in modules_in(config.auto_map)])

    @classmethod
    def is_remote_code(cls) -> bool:
        """Otherwise Transformers would copy the code itself, over any of the user's files."""
        return False

    def attention_implementation(self) -> str:
        return attention_implementation(self.config, self.config._attn_implementation)

    def _check_and_adjust_attn_implementation(self, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        return attention_implementation(self.config, attn_implementation)


def _complete_state_dict(model: XPosPreTrainedModel, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Before `load_state_dict`: weights load whether or not they, and the model, have a trained length."""
    migrate(state_dict, {})
    if model is model.base_model:
        check_state_dict(model.config, state_dict.keys(), prefix)
        has_weights = f"{prefix}norm.weight" in state_dict
        model.trained_length.complete(state_dict, f"{prefix}trained_length.tokens", has_weights)


def _own_class(module: nn.Module) -> type:
    """Not the subclass that FSDP or a parametrization swaps in."""
    return next((cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch.")), object)


def _custom_classes(model: nn.Module) -> list[str]:
    classes = {_own_class(module) for module in model.modules()}
    return sorted(cls.__name__ for cls in classes if not is_ours(cls) and any(map(is_ours, cls.__mro__)))


def _require_custom_classes(model: XPosPreTrainedModel) -> XPosPreTrainedModel:
    present = {cls.__name__ for module in model.modules() for cls in type(module).__mro__}
    if missing := [name for name in model.config.custom_classes or () if name not in present]:
        raise ValueError(
            f"{model.name_or_path} was saved with {', '.join(missing)}, which {type(model).__name__} does not have. "
            "Load it with the class that builds them, or with trust_remote_code=True if it holds that class's file. "
            "To load the weights without them, pass custom_classes=None."
        )
    return model
