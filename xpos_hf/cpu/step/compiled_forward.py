"""A model's `forward`, in which decoding steps are compiled. Any other call goes to the model's own."""

import inspect
import logging
from collections.abc import Sequence
from functools import cached_property
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from ...model.compat import modeling_outputs
from ...model.planning import Plan, plan_passes
from ...model.storage import KeyStorage
from .drafting import Computed, drafts_of
from .graphs import StepInputs
from .library import SIZES, Library
from .step_inputs import blockwise_inputs, global_inputs
from .unchanged import ModelParts

logger = logging.getLogger(__name__)

_POSITIONAL = "input_ids", "attention_mask", "position_ids", "cache"
_UNDERSTOOD = {*_POSITIONAL, "past_key_values", "use_cache", "logits_to_keep", "return_dict", "prefill_chunk_size"}
_UNDERSTOOD |= {"tokenizer"}  # `generate()` passes it on, and the model makes no use of it.
_OFF = {"output_attentions": False, "output_hidden_states": False}
_BUILT_IN_ATTENTION = "xpos_blockwise", "sdpa"


class CompiledForward:
    """Set as `model.forward`, so that the model's class, and with it what is saved, stays as it is.

    Args:
        in_a_command: A command does not wait for the compiler, and takes eager steps until that has finished. And since
            no user's code can change its model, it does not look for changes at every step.
    """

    def __init__(self, model: Any, in_a_command: bool) -> None:
        self._model = model
        self._in_a_command = in_a_command
        self._parts: ModelParts | None = None
        self._library: Library | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Loaded machine code cannot be copied. A copy of the model loads it again."""
        return type(self), (None, self._in_a_command), {"_model": self._model}

    @cached_property
    def __signature__(self) -> inspect.Signature:
        """`generate()` reads which arguments a model takes."""
        return inspect.signature(MethodType(type(self._model).forward, self._model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and len(args) <= len(_POSITIONAL):
            given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
            ids = given.get("input_ids")
            cache = given.get("cache", given.get("past_key_values"))
            if type(ids) is Tensor and ids.ndim == 2 and ids.is_cpu and hasattr(cache, "history_for"):
                if len(ids) == 1 and not ids.is_floating_point():
                    drafts_of(cache).read(ids[0])
                if self._is_a_step(ids, cache, given) and self.prepare() and self._size_for(ids.numel()):
                    return self._step(ids, cache, given)
        return type(self._model).forward(self._model, *args, **kwargs)

    def prepare(self) -> bool:
        """Have any missing graphs compiled. Returns whether the model can have any."""
        if self._parts is None or not (self._in_a_command or self._parts.are_current()):
            known = self._parts and self._parts.obstacle
            self._parts = ModelParts(self._model)
            if self._parts.obstacle not in (None, known):
                logger.info("Decoding is not compiled for this model, since %s.", self._parts.obstacle)
        if self._parts.obstacle:
            return False
        if self._library is None or not self._library.serves(self._parts.shapes):
            self._library = Library(self._parts.shapes, waits=not self._in_a_command)
        return True

    def start_compiling(self) -> None:
        """Now, and not at the first step."""
        if self._library is not None:
            self._library.start()

    def _is_a_step(self, ids: Tensor, cache: Any, given: dict[str, Any]) -> bool:
        """A few tokens after a cache, of which only the logits are wanted."""
        model = self._model
        config = model.config
        if not 0 < ids.numel() <= SIZES[-1] or not cache.is_initialized:
            return False
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.get_default_device().type != "cpu":
            return False
        others = given.keys() - _UNDERSTOOD
        if any(given[name] is not None and given[name] is not _OFF.get(name) for name in others):
            return False
        if type(given.get("logits_to_keep", 0)) is not int or not given.get("return_dict", config.return_dict):
            return False
        if config.output_attentions or config.output_hidden_states:
            return False
        if config.num_hidden_layers != len(model.model.layers):  # An early exit.
            return False
        if config.attention_dropout and any(module.training for module in model.modules()):
            return False
        return config._attn_implementation in _BUILT_IN_ATTENTION

    def _size_for(self, tokens: int) -> int | None:
        assert self._library is not None
        return self._library.size_for(tokens)

    def _step(self, ids: Tensor, cache: Any, given: dict[str, Any]) -> Any:
        """As `XPosModel.forward`. The cache's own storage takes the new keys, once all layers have run."""
        decoder = self._model.model
        decoder.follow_config()
        batch_size, seq_len = ids.shape
        mask = given.get("attention_mask")
        position_ids = given.get("position_ids")
        with cache.transaction():
            history = cache.history_for(decoder, ids)
            [plan] = plan_passes(decoder.config, ids, history, mask, position_ids)
            storages = cache.stage(plan)
            if ids.numel() == 1 and not plan.chunk.padded and position_ids is None and not history.static_slots:
                computed, start = self._with_drafts(plan, storages, cache)
            else:
                computed, start = self._compute(plan, storages), 0
            stop = start + ids.numel()
            for storage, new in zip(storages, computed.new, strict=True):
                if new[0].shape[2] > 1:
                    new = [x.narrow(2, start, stop - start) for x in new]
                if batch_size > 1:
                    new = [x[0].unflatten(1, (batch_size, seq_len)).transpose(0, 1) for x in new]
                storage.update(*new)
        logits = computed.logits[0, start:stop].view(batch_size, seq_len, -1)
        return modeling_outputs.CausalLMOutputWithPast(logits=logits[:, -given.get("logits_to_keep", 0) :], cache=cache)

    def _with_drafts(self, plan: Plan, storages: Sequence[KeyStorage], cache: Any) -> tuple[Computed, int]:
        """A step that holds the plan's one token, and that token's place in it."""
        drafts = drafts_of(cache)
        token = int(plan.chunk.inputs)
        if found := drafts.take(token, plan):
            return found
        tokens = [token, *drafts.guess()]
        config = self._model.config
        if len(tokens) == 1 or not self._size_for(len(tokens)) or max(tokens) >= config.vocab_size:
            return self._compute(plan, storages), 0
        # Planning changes nothing. A history that records need not choose which keys to drop.
        [ahead] = plan_passes(config, torch.tensor([tokens]), plan.before.replace(recording="all"))
        computed = self._compute(ahead, storages)
        drafts.keep(tokens, computed, plan)
        return computed, 0

    def _compute(self, plan: Plan, storages: Sequence[KeyStorage]) -> Computed:
        assert self._parts is not None and self._library is not None
        decoder = self._model.model
        config = decoder.config
        ids = plan.chunk.inputs.reshape(1, -1)
        size = self._size_for(ids.shape[1])
        assert size is not None
        *layers, head = self._library.graphs(size)
        states = decoder.embed_tokens(torch.nn.functional.pad(ids, (0, size - ids.shape[1]))).float()
        inputs: dict[str, StepInputs] = {}
        shapes: dict[str, tuple[int, ...]] = {}
        new = []
        width = config.num_key_value_heads * config.head_dim
        *weights, head_weights = self._parts.weights
        for kind, layer, own, storage in zip(config.layer_kinds, layers, weights, storages, strict=True):
            if kind not in inputs:
                if kind == "global":
                    inputs[kind] = global_inputs(plan, config, size)
                else:
                    inputs[kind] = blockwise_inputs(plan, decoder.xpos_for(plan.before.rule.size, states), size)
                head_dim = inputs[kind].key_factors.shape[-1]
                shapes[kind] = len(plan.chunk.inputs), width // head_dim, int(inputs[kind].slots), head_dim
            states, *keys_and_values = layer([states, *own, *inputs[kind], *_cached(storage, shapes[kind])])
            new.append(keys_and_values)
        [logits] = head([states, *head_weights])
        return Computed(logits, new)


def _cached(storage: KeyStorage, shape: tuple[int, ...]) -> list[Tensor]:
    """Machine code does not check what it is given, and a cache may come from a file, or from a pass in autocast."""
    if [x.shape for x in storage.tensors] != [shape, shape]:
        raise ValueError("This cache is damaged: its keys do not have the shape that its history gives them.")
    return [x.to("cpu", torch.float32).contiguous() for x in storage.buffers or storage.tensors]
