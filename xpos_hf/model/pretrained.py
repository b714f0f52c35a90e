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
    """The base class of the xPos models. It initializes weights, and loads and saves checkpoints with their code."""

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
        # The weights depend on these fields, so their derived defaults are fixed when the model is built.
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
        """Refuse weights whose global layers differ in their key shift, for which Transformers would only warn.

        `from_pretrained` calls this before it reports missing and unexpected weights.
        """
        super()._adjust_missing_and_unexpected_keys(loading_info)
        refuse_other_weights(self.config, loading_info.missing_keys, loading_info.unexpected_keys)

    @classmethod
    def _from_config(cls, config: XPosConfig, **kwargs: Any) -> "XPosPreTrainedModel":
        if cls.load_with_changed_code and config.name_or_path:
            cls.load_with_changed_code(cls, config.name_or_path)  # Without trust_remote_code, it can only refuse.
        return _require_custom_classes(super()._from_config(copy.deepcopy(config), **kwargs))

    @classmethod
    def from_pretrained(cls, path: str | os.PathLike[str] | None, *args: Any, **kwargs: Any) -> Any:
        """Load a model from a checkpoint, as `PreTrainedModel.from_pretrained` does.

        If the model's code in the checkpoint has been edited or extended, that code runs only with
        `trust_remote_code=True`. Without it, loading fails rather than ignoring the change.

        Args:
            path: A checkpoint folder, or the name of a model on the Hugging Face Hub.
            *args: The other positional arguments of `PreTrainedModel.from_pretrained`.
            **kwargs: Its keyword arguments. Fields of `XPosConfig`, such as `attention_block_size`, override the saved
                values.

        Returns:
            The model, in evaluation mode.
        """
        if path and cls.load_with_changed_code and (loaded := cls.load_with_changed_code(cls, path, *args, **kwargs)):
            return loaded
        if path and kwargs.get("trust_remote_code"):
            hub = {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs}
            stored, _ = XPosConfig.get_config_dict(path, subfolder=kwargs.get("subfolder", ""), **hub)
            if reference := stored.get("auto_map", {}).get("AttentionInterface"):
                function = get_class_from_dynamic_module(reference, path, **hub)
                AttentionInterface.register(stored["attention_function"], function)
        if isinstance(places := kwargs.get("device_map"), dict):  # A map written for Llama lacks `trained_length`.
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
        """Save the model as `PreTrainedModel.save_pretrained` does, together with its code.

        The code of a subclass or a custom attention function is saved too, if it is defined in a module rather than in
        a script or a notebook. A Python file in the folder that you wrote or edited is never replaced.

        Args:
            save_directory: The folder to write.
            is_main_process: In distributed training, whether this process is the one that writes the files.
            *args: The other positional arguments of `PreTrainedModel.save_pretrained`.
            **kwargs: Its keyword arguments, such as `push_to_hub`.
        """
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
        # During training, Trainer pushes the parent folder of its checkpoints to the Hub. It copies no code there, and
        # offers no hook to do so. So recognize a Trainer checkpoint by how this method is called, and copy the code.
        is_of_trainer = "state_dict" in kwargs and re.fullmatch(r"checkpoint-\d+", folder.name)
        if saves and is_of_trainer and self.saves_code_beside_checkpoints:
            with suppress(OSError, ValueError):  # The checkpoint itself is whole.
                save_code(folder.parent, [folder / f"{module}.py" for module in modules_in(config.auto_map)])

    @classmethod
    def is_remote_code(cls) -> bool:
        """Return `False`. For remote code, Transformers would copy the files itself, and overwrite the user's."""
        return False

    def attention_implementation(self) -> str:
        return attention_implementation(self.config, self.config._attn_implementation)

    def _check_and_adjust_attn_implementation(self, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        return attention_implementation(self.config, attn_implementation)


def _complete_state_dict(model: XPosPreTrainedModel, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A hook before `load_state_dict`, which lets weights load whether or not they have the trained-length buffer."""
    migrate(state_dict, {})
    if model is model.base_model:
        check_state_dict(model.config, state_dict.keys(), prefix)
        has_weights = f"{prefix}norm.weight" in state_dict
        model.trained_length.complete(state_dict, f"{prefix}trained_length.tokens", has_weights)


def _own_class(module: nn.Module) -> type:
    """Return a module's class, ignoring any subclass that FSDP or a parametrization has swapped in."""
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
