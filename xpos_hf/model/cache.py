"""`XPosCache`, the key-value cache of an xPos model.

The cache consists of one `History`, which records which token is in which slot for all layers, and one `Storage` per
layer, which holds the tensors. Each forward call is a transaction: `history_for` gives the planner the current history,
`stage` makes the new storage objects that the layers fill, and the cache adopts them only if the call succeeds.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import Tensor

from .cache_file import FileContents, history_in, layer_in, read_file, tensors_of, write_file
from .compat import Cache, PreTrainedModel
from .configuration_xpos import XPosConfig
from .fingerprint import Fingerprint, are_alike, fingerprint_of, first_sample_of
from .history import History, Recording
from .planning import Plan, is_wide
from .positions import BlockRule
from .retention import RetentionState
from .storage import AppendStorage, Archive, KeyStorage, RingStorage, Storage, is_writable

Contents = tuple[History | None, list[Storage]]

_STATIC_SLOTS_STEP = 256
_EMPTY_STORAGE = {"attention": AppendStorage, "global": Archive, "retention": RetentionState}


class XPosCache(Cache):
    """The key-value cache of an xPos model.

    A token attends only to its own block and the one before, so the cache holds at most two blocks and the attention
    sinks for each sequence and layer, however long the text is. It grows with the text only for global layers,
    look-back or full attention, or while `activate_past_recording` is in effect.

    The model makes a cache when it needs one, and returns it as `output.cache`. Pass it back as `cache=` to continue
    the text. Each call updates the cache in place, so use `copy.deepcopy` to continue one text in several ways. A call
    that fails leaves the cache as it was or, in rare cases, unusable until `reset`. A cache belongs to the model that
    filled it: a model with other weights, adapters or attention settings refuses it.

    Args:
        config: The model's `XPosConfig`.
        static: Whether every tensor keeps its shape and memory address after the first call, for `torch.compile`. With
            blocks of more than 1,024 tokens, each `generate()` call sizes the tensors to the length that it needs. A
            model with global layers, look-back or full attention cannot use a static cache.
        num_sink_tokens: The number of attention sinks: leading tokens, such as those of a system prompt, that stay
            visible to the whole text. The default is `config.num_sink_tokens`.
        block_size: For internal use: the model sets it to the block size of a training step. Leave it at 0, which means
            `config.attention_block_size`.

    Example:
        >>> import torch
        >>> from xpos_hf import DEMO_MODEL, XPosCache, XPosForCausalLM
        >>> model = XPosForCausalLM.from_pretrained(DEMO_MODEL)
        >>> cache = XPosCache(model.config)
        >>> with torch.no_grad():
        ...     output = model(torch.tensor([[5, 6, 7]]), cache=cache)
        ...     output = model(torch.tensor([[8, 9]]), cache=cache)
        >>> cache.get_seq_length()
        5
        >>> cache.crop(-1)
        >>> cache.save("story.cache")
        >>> XPosCache.load("story.cache", model.config).get_seq_length()
        4
    """

    def __init__(
        self, config: XPosConfig, static: bool = False, num_sink_tokens: int | None = None, *, block_size: int = 0
    ) -> None:
        super().__init__(layers=[])
        self._rule = BlockRule.from_config(config, num_sink_tokens, block_size)
        self._static = static
        self._settings = _settings_of(config, self._rule.size)
        self._kinds = config.layer_kinds
        if static and config.keeps_every_key:
            raise ValueError(
                "Global layers, look-back and full attention keep every key, so they have no static cache of fixed "
                "size. Use the default cache."
            )
        # Which weights filled the cache. The oldest cache files have only a sample of them.
        self._fingerprint: Fingerprint | None = None
        self._weights: Tensor | None = None
        self._trusts_weights = False
        self._generating = False
        self._slots_needed: int | None = None  # With wide blocks: the slots that the running `generate()` call needs.
        self._has_no_drafts = False  # True until the first call after recording began, or after the last crop.
        self._staged: Contents | None = None
        self.reset()

    def trust_weights(self) -> "XPosCache":
        """Stop checking at each call that the model's weights are the ones that filled the cache.

        Use this if the model never changes, or if you call `check_model` yourself.

        Returns:
            The cache itself.
        """
        self._trusts_weights = True
        return self

    def reset(self) -> None:
        """Empty the cache, so that it can be used for a new text. This also ends `activate_past_recording`."""
        self._recording: Recording | None = None
        self.clear()

    def clear(self) -> None:
        """Empty the cache. Unlike `reset`, this leaves `activate_past_recording` in effect."""
        self.history: History | None = None
        self.layers: list[Storage] = [_EMPTY_STORAGE[kind]() for kind in self._kinds]
        self._is_consistent = True
        self._is_from_file = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Count the tokens that the model has been given.

        Args:
            layer_idx: Ignored, since the count is the same for all layers.

        Returns:
            The number of tokens in each sequence, including padding and tokens whose keys have been dropped.
        """
        return 0 if self.history is None else int(self.history.length)

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def is_recording_past(self, layer_idx: int = 0) -> bool:
        return self._recording is not None

    num_sink_tokens = property(lambda self: self._rule.sinks)
    batch_size = property(lambda self: -1 if self.history is None else len(self.history.padding))
    trusts_weights = property(lambda self: self._trusts_weights)
    is_consistent = property(lambda self: self._is_consistent)
    is_initialized = property(lambda self: self.history is not None)
    is_compileable = property(lambda self: self._static)
    is_croppable = property(lambda self: not self._static and "retention" not in self._kinds)

    def update(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError("XPosCache works only with xPos models. Leave the cache out, and the model will make its own.")

    get_mask_sizes = update

    def activate_past_recording(self, **kwargs: object) -> None:
        """Start keeping every key, so that `crop` can remove any number of the tokens that are added from here on.

        Normally the cache drops keys once they are out of the attention window, which limits how far `crop` can go
        back. While it is recording, the cache grows with the text until the next `crop`, which shrinks it to two blocks
        again. Recording lasts until `deactivate_past_recording` or `reset`.

        Args:
            **kwargs: Ignored. They are accepted for compatibility with Transformers' caches.

        Raises:
            ValueError: If the cache is static, or the model has retention layers.
        """
        if "retention" in self._kinds:
            raise ValueError(
                "Assisted and prompt-lookup decoding remove rejected tokens from the cache, but tokens cannot be "
                "removed from the state of a retention layer. Use greedy decoding, sampling or beam search."
            )
        if self._static:
            raise ValueError(
                "Assisted and prompt-lookup decoding remove rejected tokens from the cache, but tokens cannot be "
                "removed from a static cache. Use the default cache."
            )
        self._recording = self._recording or ("drafts" if self._generating else "all")
        self._has_no_drafts = True

    def deactivate_past_recording(self) -> None:
        """End `activate_past_recording`, and drop the keys that are out of the attention window."""
        self._recording = None
        self.crop(0)

    def crop(self, tokens_to_remove: int) -> None:
        """Remove tokens from the end of the cached text, and shrink the cache to two blocks and the sinks.

        The keys that global layers, look-back and full attention need are kept when the cache shrinks.

        Tokens can be removed only if the keys that the next token would attend to are still stored, as they are within
        the current block. To go further back, call `activate_past_recording` before the tokens are added.

        Args:
            tokens_to_remove: A negative number, -n, removes the last n tokens. A positive number is the number of
                tokens to keep. 0 removes no token, and only shrinks the cache.

        Raises:
            ValueError: If the keys that are needed have been dropped, if the cache is static, or if the model has
                retention layers.
        """
        count = int(tokens_to_remove)
        history = self.history
        layers = self.layers
        length = count if count > 0 else self.get_seq_length() + count
        if history is None or length <= 0:
            return self.clear()
        if length < history.length:
            if not self.is_croppable:
                raise ValueError(
                    "A static cache, or one with retention layers, cannot be cropped. To return to an earlier point, "
                    "keep a copy.deepcopy of the cache at that point."
                )
            history = history.replace(recording=self._recording).cropped(length)
            layers = [layer.truncated(length) for layer in layers]
        must_keep = (
            self._generating and self._recording == "all"
        )  # Crops by `generate()` must keep what the caller records.
        if self._rule.blockwise and history.slots.seq_len > self._rule.max_keys and not must_keep:
            history, kept = history.evict()
            layers = [layer.evicted(kept) for layer in layers]
        self._commit(history, layers)
        self._has_no_drafts = True

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._map_rows(lambda tensor: tensor.index_select(0, beam_idx.to(tensor.device)))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map_rows(lambda tensor: tensor[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map_rows(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the cache as one safetensors file with a checksum, which `XPosCache.load` reads.

        Args:
            path: The file to write, in a folder that exists. An earlier saved cache at this path is replaced
                atomically. Any other file is left alone, and a `ValueError` is raised.
        """
        write_file(path, *self.file_contents())

    @classmethod
    def load(cls, path: str | os.PathLike[str], config: XPosConfig, device: torch.device | str = "cpu") -> "XPosCache":
        """Load a cache that `save` wrote.

        The model's attention settings are checked here. Its weights are checked when the cache is first used.

        Args:
            path: The file to read.
            config: The `XPosConfig` of the model that filled the cache.
            device: The device to load the tensors on, usually `model.device`.

        Returns:
            The loaded `XPosCache`.

        Raises:
            ValueError: If the file is missing, damaged or not a saved cache, or was made with other settings.
        """
        return cls.from_file_contents(read_file(path), config, device)

    def file_contents(self) -> FileContents:
        self._check_consistent()
        tensors = {} if self._weights is None else {"weights": self._weights}
        if made_by := self._fingerprint:
            tensors |= {"checksums": made_by.checksums, "sample": made_by.sample}
        tensors |= tensors_of(self.history, self.layers)
        fields = {"model": _as_json(self._settings), "sinks": self._rule.sinks, "static": self._static}
        fields |= {"made_by": [made_by.settings, made_by.dtypes]} if made_by else {}
        return tensors, fields | {"length": self.get_seq_length(), "recording": self._recording == "all"}

    @classmethod
    def from_file_contents(cls, contents: FileContents, config: XPosConfig, device: torch.device | str) -> "XPosCache":
        tensors = {name: tensor.to(device) for name, tensor in contents[0].items()}
        fields = contents[1]
        _check_settings(fields["model"], _as_json(_settings_of(config, config.attention_block_size)))
        cache = cls(config, fields["static"], fields["sinks"])
        cache._recording = "all" if fields["recording"] else None
        cache._weights = tensors.get("weights")
        cache._is_from_file = True
        if made_by := fields.get("made_by"):
            cache._fingerprint = Fingerprint(made_by[0], made_by[1], tensors["checksums"], tensors["sample"])
        if fields["length"]:
            layers = [layer_in(tensors, index, type(layer)) for index, layer in enumerate(cache.layers)]
            cache._commit(history_in(tensors, cache._rule, fields["length"]), layers)
        return cache

    def check_model(self, decoder: PreTrainedModel, afresh: bool = True) -> None:
        """Raise a `ValueError` unless `decoder` is the model that filled the cache. An empty cache records it."""
        self._check_config(decoder)
        theirs = fingerprint_of(decoder, afresh or self._is_from_file)
        is_same = True
        if self.history is not None and self._fingerprint is not None:
            is_same = self._fingerprint.matches(theirs)
        elif self.history is not None and self._weights is not None:
            is_same = (sample := first_sample_of(decoder)) is None or are_alike(self._weights, sample)
        if not is_same:
            raise ValueError(
                "This cache was filled by a model with other weights or adapters. Start a new one with "
                "XPosCache(model.config)."
            )
        self._fingerprint = theirs
        self._weights = None
        self._is_from_file = False

    def history_for(self, decoder: PreTrainedModel, inputs: Tensor) -> History:
        """Return the history to plan a call from, after checking that the model and the batch size suit the cache."""
        is_checked = self._generating or self._trusts_weights
        if torch.compiler.is_compiling() or (is_checked and self.history is not None):
            self._check_config(decoder)
        else:
            self.check_model(decoder, afresh=False)
        if self.batch_size not in (-1, inputs.shape[0]):
            raise ValueError(f"The cache holds {self.batch_size} sequences, but the input batch has {len(inputs)}.")
        history = self.history or History.empty(self._rule, inputs.shape[0], inputs.device)
        recording = self._recording
        if recording == "drafts":
            # One token can always be cropped without recording. So a decoding loop that crops at every step, as
            # Transformers' does on MPS, can still write in place.
            recording = None if self._has_no_drafts and inputs.shape[1] == 1 else recording
            self._has_no_drafts = False
        slots = (self._slots_needed or self._rule.max_keys) if self._static else 0
        return history.replace(static_slots=slots, recording=recording)

    def check_sinks(self, config: XPosConfig, count: int) -> None:
        if BlockRule.from_config(config, count, self._rule.size).sinks != self._rule.sinks:
            raise ValueError(
                f"This cache keeps {self._rule.sinks} sinks. For {count}, start with XPosCache(model.config, "
                f"num_sink_tokens={count})."
            )

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit what is staged inside the `with` block only if it succeeds. Nested transactions join the outer one."""
        if self._staged is not None:
            yield
            return
        self._check_consistent()
        self._is_consistent = False
        self._staged = (None, [])
        try:
            yield
        except BaseException:
            for layer in self._staged[1]:
                layer.undo()
            self._is_consistent = True
            raise
        else:
            self._commit(self._staged[0] or self.history, self._staged[1] or self.layers)
            self._is_consistent = True
        finally:
            self._staged = None

    def stage(self, plan: Plan) -> list[Storage]:
        """Make the storage objects that the layers fill in one pass of a transaction."""
        assert self._staged is not None
        layers: list[Storage] = []
        for index, last in enumerate(self._staged[1] or self.layers):
            if self._kinds[index] == "retention":
                layers.append(RetentionState(last.tensors))
                continue
            if self._kinds[index] == "global":
                layers.append(Archive.after(last, int(plan.after.length)))
                continue
            if plan.write.slot is None and plan.write.kept is None:
                layer: KeyStorage = AppendStorage(last.tensors, last.buffers, self._rule.max_keys)
            else:
                layer = RingStorage(last.tensors, plan.write, shared=isinstance(last, AppendStorage))
                layer.needs_undo = not self._generating  # A failed `generate()` goes back to its own backup.
            layer.earlier = last if isinstance(last, AppendStorage) else None
            if plan.chunk.needed is not None:
                layer.entering = plan.chunk.needed[index]
                layer.seq_len = plan.chunk.tokens.seq_len
            if self._settings["lookback_keys"]:
                layer.archive = Archive.after(last.archive or Archive(), int(plan.after.length))
            layers.append(layer)
        self._staged = plan.after, layers
        return layers

    def backup(self) -> Contents | None:
        """A snapshot for one call of `restore`. An assistant model's cache needs none, as it is thrown away."""
        if self._recording == "assistant":
            return None
        layers = [layer.backup() for layer in self.layers]
        return self.history and self.history.map_rows(torch.clone).replace(length=self.get_seq_length()), layers

    def restore(self, backup: Contents) -> None:
        self._commit(*backup)

    def begin_generation(self, is_assistant: bool, max_length: int | None = None) -> None:
        self._generating = True
        if max_length and is_wide(self._rule.size):  # Rounded up, so that few shapes are compiled.
            self._slots_needed = min(max_length + -max_length % _STATIC_SLOTS_STEP, self._rule.max_keys)
        if is_assistant:
            self.crop(0)
            self.activate_past_recording()
            self._recording = "assistant"

    def end_generation(self, backup: Contents | None = None) -> None:
        self._generating = False
        self._slots_needed = None
        if backup is not None:
            self.restore(backup)
        if self._recording == "drafts":  # Transformers leaves it on, and a reused cache would grow without bound.
            self.deactivate_past_recording()

    def _check_config(self, decoder: PreTrainedModel) -> None:
        config = decoder.config
        is_of_training = decoder.training and self._rule.size == config.training_block_size
        size = self._rule.size if is_of_training else config.attention_block_size
        _check_settings(self._settings, _settings_of(config, size))

    def _check_consistent(self) -> None:
        if not self._is_consistent:
            raise ValueError("The cache was interrupted while it was being written. Call reset(), or make a new one.")

    def _map_rows(self, function: Callable[[Tensor], Tensor]) -> None:
        if self.history is not None:
            self._commit(self.history.map_rows(function), [layer.map(function) for layer in self.layers])

    def _commit(self, history: History | None, layers: list[Storage]) -> None:
        if self._static and history is not None:  # CUDA graphs replay on fixed addresses.
            old = [] if self.history is None else self.history.tensors()
            old += [tensor for layer in self.layers for tensor in layer.tensors]

            def pinned(new: Tensor) -> Tensor:
                return _copy_into(old.pop(0) if old else None, new)

            # A Python integer would recompile the graph at every step.
            length = pinned(history.padding.new_zeros(()) + history.length)
            history = history.map_rows(pinned).replace(length=length)
            for layer in layers:
                layer.tensors = [pinned(tensor) for tensor in layer.tensors]
        self.history = history
        self.layers = layers


def _settings_of(config: XPosConfig, block_size: int) -> dict[str, object]:
    sizes = {"num_hidden_layers": config.num_hidden_layers, "intermediate_size": config.intermediate_size}
    return config.attention_settings(block_size) | sizes


def _as_json(settings: dict[str, object]) -> dict[str, object]:
    return json.loads(json.dumps(settings, default=sorted))


def _check_settings(of_cache: dict[str, object], of_model: dict[str, object]) -> None:
    if of_cache != of_model:
        names = ", ".join(name for name in of_model | of_cache if of_model.get(name) != of_cache.get(name))
        raise ValueError(
            f"This cache was made for a model with other {names}. Start a new one with XPosCache(model.config)."
        )


def _copy_into(old: Tensor | int | None, new: Tensor) -> Tensor:
    if old is new:
        return new
    if isinstance(old, Tensor) and old.shape == new.shape and is_writable(old, new):
        return old.copy_(new.detach())
    new = new.detach().clone(memory_format=torch.contiguous_format)
    if not torch.compiler.is_compiling():  # There is no public way to tell CUDA graphs that a tensor stays.
        torch._dynamo.mark_static_address(new)
    return new
