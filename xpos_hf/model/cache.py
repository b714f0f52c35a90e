"""The cache: one `History` for all layers, and a `Storage` for each. It takes a call's result whole, or not at all.

A pass fills a new storage, made from the last one. That one stays valid, so a failed call can go back to it.
"""

import copy
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .compat import Cache, mark_static_address
from .configuration_xpos import XPosConfig
from .fingerprint import Fingerprint, are_alike, fingerprint_of, first_sample_of
from .planning import Plan, is_wide
from .positions import BlockRule, History, KeptColumns, Positions, Recording, Write
from .saving import FileContents, read_file, write_file

Contents = tuple[History | None, list["Storage"]]

_STATIC_SLOTS_STEP = 256


class XPosCache(Cache):
    """What an xPos model remembers between calls. The model makes one when it needs one.

    Args:
        config: The model's config.
        static: Keep every tensor's shape and address after the first call, for `torch.compile`. With blocks wider than
            1,024, each `generate()` sizes them to its own length.
        num_sink_tokens: How many leading tokens stay visible, such as a system prompt's. By default the config's.
    """

    # Of the model that filled the cache. One from an earlier release has only a sample of its weights.
    _fingerprint: Fingerprint | None = None
    _weights: Tensor | None = None
    _slots_needed: int | None = None  # By the `generate()` call under way, if that is fewer than two wide blocks.
    _has_no_drafts = False  # Since it began to record, or was last cropped.

    def __init__(self, config: XPosConfig, static: bool = False, num_sink_tokens: int | None = None) -> None:
        super().__init__(layers=[])
        self._rule, self._static = BlockRule.from_config(config, num_sink_tokens), static
        self._settings = _settings_of(config)
        self._is_retention = [index in (config.retention_layers or ()) for index in range(config.num_hidden_layers)]
        if static and not config.blockwise and not all(self._is_retention):
            raise ValueError("Full attention has no cache of fixed size. Use the default cache, or blockwise=True.")
        if static and self._settings["lookback_keys"] and not all(self._is_retention):
            raise ValueError("Look-back keeps every key, so its cache has no fixed size. Use the default cache.")
        self._generating = False
        self._staged: Contents | None = None
        self.reset()

    def reset(self) -> None:
        self._recording: Recording | None = None
        self.clear()

    def clear(self) -> None:
        """Forget the text, but go on recording."""
        self.history: History | None = None
        self.layers: list[Storage] = [RetentionState() if kind else AppendStorage() for kind in self._is_retention]
        self._is_consistent, self._is_from_file = True, False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """All columns that the model has been given, including padding and those no longer stored."""
        return 0 if self.history is None else int(self.history.length)

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def is_recording_past(self, layer_idx: int = 0) -> bool:
        return self._recording is not None

    num_sink_tokens = property(lambda self: self._rule.sinks)
    batch_size = property(lambda self: -1 if self.history is None else len(self.history.padding))
    is_consistent = property(lambda self: self._is_consistent)
    is_initialized = property(lambda self: self.history is not None)
    is_compileable = property(lambda self: self._static)
    is_croppable = property(lambda self: not self._static and not any(self._is_retention))

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("XPosCache serves only xPos models. Leave the cache out, and the model will make its own.")

    get_mask_sizes = update

    def activate_past_recording(self, **kwargs: Any) -> None:
        """From now on, keep all keys between one `crop` and the next, so that any of them can be taken back."""
        if any(self._is_retention):
            raise ValueError(
                "Assisted and prompt-lookup decoding take tokens back, which the state of a retention layer cannot "
                "do. Use greedy decoding, sampling or beam search."
            )
        if self._static:
            raise ValueError("A static cache cannot take draft tokens back. Use the default cache for this decoding.")
        self._recording = self._recording or ("drafts" if self._generating else "all")
        self._has_no_drafts = True

    def deactivate_past_recording(self) -> None:
        self._recording = None
        self.crop(0)

    def crop(self, tokens_to_remove: int) -> None:
        """Take back the last `-tokens_to_remove` columns, and shrink to two blocks. A positive number is a length."""
        count, history, layers = int(tokens_to_remove), self.history, self.layers
        length = count if count > 0 else self.get_seq_length() + count
        if history is None or length <= 0:
            return self.clear()
        if length < history.length:
            if not self.is_croppable:
                raise ValueError("A static cache, or one with retention layers, cannot be cropped. Use copy.deepcopy.")
            history = history.replace(recording=self._recording).cropped(length)
            layers = [copy.copy(x).with_archive(x.archive and x.archive.truncated(length)) for x in layers]
        must_keep = self._generating and self._recording == "all"  # The loop's crops are not the caller's.
        if self._rule.blockwise and history.slots.width > self._rule.max_keys and not must_keep:
            history, kept = history.evict()
            layers = [RingStorage(_gather_slots(x.tensors, kept)).with_archive(x.archive) for x in layers]
        self._commit(history, layers)
        self._has_no_drafts = True

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._map_rows(lambda tensor: tensor.index_select(0, beam_idx.to(tensor.device)))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map_rows(lambda tensor: tensor[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map_rows(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. It replaces an earlier saved cache, and no other file."""
        write_file(path, *self.file_contents())

    @classmethod
    def load(cls, path: str | os.PathLike[str], config: XPosConfig, device: Any = "cpu") -> "XPosCache":
        """A saved cache, for the model of `config` on `device`. Other weights are refused at its first use."""
        return cls.from_file_contents(read_file(path), config, device)

    def file_contents(self) -> FileContents:
        self._check_consistent()
        tensors = {} if self._weights is None else {"weights": self._weights}
        if made_by := self._fingerprint:
            tensors |= {"checksums": made_by.checksums, "sample": made_by.sample}
        if history := self.history:
            tensors |= {"padding": history.padding, "complete_from": history.complete_from}
            tensors |= {"last": torch.stack(history.last), "slots": torch.stack(history.slots)}
            tensors |= {} if history.archive is None else {"archive": history.archive}
        for index, layer in enumerate(self.layers):
            stored = layer
            if history and not self._is_retention[index]:  # An empty slot still has the key that was cropped.
                is_empty = ~history.slots.is_real[:, None, :, None]
                stored = Storage([x.masked_fill(is_empty.to(x.device), 0) for x in layer.tensors])
            for kind, storage in (("layers", stored), ("archives", layer.archive)):
                tensors |= {f"{kind}.{index}.{at}": x for at, x in enumerate(storage.tensors if storage else ())}
        fields = {"model": _as_json(self._settings), "sinks": self._rule.sinks, "static": self._static}
        fields |= {"made_by": [made_by.settings, made_by.dtypes]} if made_by else {}
        return tensors, fields | {"length": self.get_seq_length(), "recording": self._recording == "all"}

    @classmethod
    def from_file_contents(cls, contents: FileContents, config: XPosConfig, device: Any) -> "XPosCache":
        tensors, fields = {name: tensor.to(device) for name, tensor in contents[0].items()}, contents[1]
        _check_settings(fields["model"], _as_json(_settings_of(config)))
        cache = cls(config, fields["static"], fields["sinks"])
        cache._recording = "all" if fields["recording"] else None
        cache._weights, cache._is_from_file = tensors.get("weights"), True
        if made_by := fields.get("made_by"):
            cache._fingerprint = Fingerprint(made_by[0], made_by[1], tensors["checksums"], tensors["sample"])
        if fields["length"]:
            for index, layer in enumerate(cache.layers):
                stored, archived = (
                    [tensors[name] for at in range(2) if (name := f"{kind}.{index}.{at}") in tensors]
                    for kind in ("layers", "archives")
                )
                cache.layers[index] = type(layer)(stored).with_archive(Archive(archived) if archived else None)
            rows = (
                tensors["padding"],
                tensors["complete_from"],
                Positions(*tensors["last"]),
                Positions(*tensors["slots"]),
            )
            history = History(cache._rule, 0, None, fields["length"], *rows, tensors.get("archive"))
            cache._commit(history, cache.layers)
        return cache

    def check_model(self, decoder: Any, afresh: bool = True) -> None:
        """Note whose text an empty cache takes, and refuse any other model."""
        _check_settings(self._settings, _settings_of(decoder.config))
        theirs, is_same = fingerprint_of(decoder, afresh or self._is_from_file), True
        if self.history is not None and self._fingerprint is not None:
            is_same = self._fingerprint.matches(theirs)
        elif self.history is not None and self._weights is not None:
            is_same = (sample := first_sample_of(decoder)) is None or are_alike(self._weights, sample)
        if not is_same:
            raise ValueError("This cache is of a model with other weights or adapters. Use XPosCache(model.config).")
        self._fingerprint, self._weights, self._is_from_file = theirs, None, False

    def history_for(self, decoder: Any, inputs: Tensor) -> History:
        """What a model plans from, if the cache suits it and its input."""
        if torch.compiler.is_compiling() or (self._generating and self.history is not None):
            _check_settings(self._settings, _settings_of(decoder.config))
        else:
            self.check_model(decoder, afresh=False)
        if self.batch_size not in (-1, inputs.shape[0]):
            raise ValueError(f"The cache holds {self.batch_size} rows, but the input has {len(inputs)}.")
        history = self.history or History.empty(self._rule, inputs.shape[0], inputs.device)
        recording = self._recording
        if recording == "drafts":
            # One token can always be taken back. So the loop that crops at every step, as on MPS, writes in place.
            recording = None if self._has_no_drafts and inputs.shape[1] == 1 else recording
            self._has_no_drafts = False
        slots = (self._slots_needed or self._rule.max_keys) if self._static else 0
        return history.replace(static_slots=slots, recording=recording)

    def check_sinks(self, config: XPosConfig, count: int) -> None:
        if BlockRule.from_config(config, count).sinks != self._rule.sinks:
            raise ValueError(
                f"This cache keeps {self._rule.sinks} sinks. For {count}, start with XPosCache(model.config, "
                f"num_sink_tokens={count})."
            )

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit what the block stages if it succeeds, and otherwise nothing. An inner block joins the outer one."""
        if self._staged is not None:
            yield
            return
        self._check_consistent()
        self._is_consistent, self._staged = False, (None, [])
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

    def stage(self, plan: Plan) -> list["Storage"]:
        """The storage that each layer fills in one pass of a transaction."""
        assert self._staged is not None
        layers: list[Storage] = []
        for index, last in enumerate(self._staged[1] or self.layers):
            if self._is_retention[index]:
                layers.append(RetentionState(last.tensors))
                continue
            if plan.write.slot is None and plan.write.kept is None:
                layer: KeyStorage = AppendStorage(last.tensors, getattr(last, "buffers", ()), self._rule.max_keys)
            else:
                layer = RingStorage(last.tensors, plan.write, shared=isinstance(last, AppendStorage))
            layer.earlier = last if isinstance(last, AppendStorage) else None
            if plan.columns is not None:
                layer.columns, layer.width = plan.columns[index], plan.tokens.width
            if plan.after.archive is not None:
                layer.archive = (last.archive or Archive()).truncated(final_length=plan.after.archive.shape[1])
            layers.append(layer)
        self._staged = plan.after, layers
        return layers

    def backup(self) -> Contents | None:
        """What `restore` goes back to, once. An assistant's cache is thrown away instead."""
        if self._recording == "assistant":
            return None
        layers = [layer.backup() for layer in self.layers]
        return self.history and self.history.map_rows(torch.clone).replace(length=self.get_seq_length()), layers

    def restore(self, backup: Contents) -> None:
        self._commit(*backup)

    def begin_generation(self, is_assistant: bool, most_columns: int | None = None) -> None:
        self._generating = True
        if most_columns and is_wide(self._rule.size):  # Rounded up, so that few shapes are compiled.
            self._slots_needed = min(most_columns + -most_columns % _STATIC_SLOTS_STEP, self._rule.max_keys)
        if is_assistant:
            self.crop(0)
            self.activate_past_recording()
            self._recording = "assistant"

    def end_generation(self, backup: Contents | None = None) -> None:
        self._generating, self._slots_needed = False, None
        if backup is not None:
            self.restore(backup)
        if self._recording == "drafts":  # Transformers leaves it on, and a reused cache would grow without bound.
            self.deactivate_past_recording()

    def _check_consistent(self) -> None:
        if not self._is_consistent:
            raise ValueError("The cache was interrupted while it was being written. Call reset(), or make a new one.")

    def _map_rows(self, function: Callable[[Tensor], Tensor]) -> None:
        if self.history is not None:
            self._commit(self.history.map_rows(function), [layer.map(function) for layer in self.layers])

    def _commit(self, history: History | None, layers: list["Storage"]) -> None:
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
        self.history, self.layers = history, layers


class Storage:
    """`keys` and `values`, `[batch, kv_heads, slots, head_dim]`, or a retention `state`, `[batch, heads, d, d]`."""

    supports_early_init = False

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        self.tensors = list(tensors)
        self.archive: Archive | None = None

    is_initialized = property(lambda self: bool(self.tensors))
    keys = property(lambda self: self.tensors[0] if len(self.tensors) == 2 else None)
    values = property(lambda self: self.tensors[1] if len(self.tensors) == 2 else None)
    state = property(lambda self: self.tensors[0] if len(self.tensors) == 1 else None)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Storage":
        mapped = type(self)([function(tensor) for tensor in self.tensors])
        return mapped.with_archive(self.archive and Archive([function(tensor) for tensor in self.archive.tensors]))

    def with_archive(self, archive: "Archive | None") -> "Storage":
        self.archive = archive
        return self

    def backup(self) -> "Storage":
        """A storage that no later pass overwrites. Appending overwrites nothing, and so needs no copy."""
        return type(self)([tensor.clone() for tensor in self.tensors]).with_archive(self.archive)

    def undo(self) -> None:
        """Restore what `update` overwrote in the storage that this one was made from."""


class RetentionState(Storage):
    def update(self, state: Tensor) -> None:
        self.tensors = [state]


class KeyStorage(Storage):
    columns: KeptColumns | None = None  # Those that enter this layer, of the `width` in the pass; None if all.
    width = 0
    earlier: "AppendStorage | None" = None  # The one that this was made from, until `update`.

    def update(self, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        """Store new keys and values, and return all that the new queries may see, as `Plan.visibility` lists them."""
        if self.columns is not None:  # All layers share one history. No wanted output sees these zeros.
            key, value = self.columns.spread(key, self.width), self.columns.spread(value, self.width)
        visible, self.earlier = self._store([key, value]), None
        return visible

    def _store(self, new: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError


class AppendStorage(KeyStorage):
    """Keeps every key. Its tensors are the start of larger `buffers`, so that a step copies nothing."""

    _is_backed_up = False

    def __init__(self, tensors: Sequence[Tensor] = (), buffers: Sequence[Tensor] = (), likely_length: int = 0) -> None:
        super().__init__(tensors)
        self.buffers, self._likely_length = list(buffers or tensors), likely_length

    def backup(self) -> Storage:
        self._is_backed_up = True
        return self

    def move_to(self, copies: list[Tensor], will_be_overwritten: bool = False) -> None:
        """Let go of tensors that a later storage has copied. Until a call's end, the cache would hold both."""
        same_kind = self.tensors and (self.keys.dtype, self.keys.device) == (copies[0].dtype, copies[0].device)
        if same_kind and not (will_be_overwritten and self._is_backed_up):
            self.buffers, self.tensors = copies, [part[:, :, : self.keys.shape[2]] for part in copies]

    def _store(self, new: list[Tensor]) -> list[Tensor]:
        start = self.tensors[0].shape[2] if self.tensors else 0
        stop = start + new[0].shape[2]
        if not (room := self._room(stop)) or torch.is_grad_enabled():  # Autograd's saved tensors must stay as they are.
            self.tensors = self.buffers = _concat(self.tensors, new)
            return self.tensors
        if not self.buffers or stop > self.buffers[0].shape[2] or not _is_writable(self.buffers[0], new[0]):
            self.buffers = [part.new_empty(*part.shape[:2], room, part.shape[3]) for part in new]
            for buffer, part in zip(self.buffers, self.tensors, strict=False):
                buffer[:, :, :start] = part
            if self.earlier:
                self.earlier.move_to(self.buffers)
        for buffer, part in zip(self.buffers, new, strict=True):
            buffer[:, :, start:stop] = part
        self.tensors = [buffer[:, :, :stop] for buffer in self.buffers]
        return self.tensors

    def _room(self, length: int) -> int:
        """The size of any new buffers. A first call gets none, since it may be the last."""
        limit = self._likely_length if length <= self._likely_length else 2 * length
        return min(length + length // 32 + 64, limit) if self.tensors else 0


class Archive(AppendStorage):
    """The keys and values of every column, for look-back. It stands beside a layer's storage of its two blocks."""

    def truncated(self, length: int | None = None, final_length: int = 0) -> "Archive":
        return Archive([tensor[:, :, :length] for tensor in self.tensors], self.buffers, final_length)

    def _room(self, length: int) -> int:
        """For the whole call at once, and for the reply after it."""
        return self._likely_length + self._likely_length // 16 + 256


class RingStorage(KeyStorage):
    """Keeps two blocks and the sinks. A step overwrites the oldest key, and touches no other."""

    def __init__(self, tensors: Sequence[Tensor] = (), write: Write | None = None, shared: bool = False) -> None:
        super().__init__(tensors)
        self._write = write or Write()
        self._shared = shared  # Whether the tensors are another kind of storage's, and so must not be overwritten.
        self._overwritten: list[tuple[Tensor, Tensor, Tensor]] = []

    def undo(self) -> None:
        for tensor, index, old in self._overwritten:
            tensor.scatter_(2, index, old)

    def _store(self, new: list[Tensor]) -> list[Tensor]:
        if self._write.kept is not None:
            visible = _concat(self.tensors, new)
            self.tensors = _gather_slots(visible, self._write.kept)
            return visible
        assert self._write.slot is not None
        if self._shared or not _is_writable(self.tensors[0], new[0]):
            self.tensors = [part.to(new[0], copy=True, memory_format=torch.contiguous_format) for part in self.tensors]
            if self.earlier:
                self.earlier.move_to(self.tensors, will_be_overwritten=True)
        index = self._write.slot.to(new[0].device).view(-1, 1, 1, 1).expand_as(new[0])
        for tensor, part in zip(self.tensors, new, strict=True):
            self._overwritten.append((tensor, index, tensor.gather(2, index)))
            tensor.scatter_(2, index, part)
        return self.tensors


def _gather_slots(tensors: Sequence[Tensor], slots: Tensor) -> list[Tensor]:
    """Whole rows of features are copied at a time, which is several times as fast as `gather`."""
    (batch, heads, width, features), device = tensors[0].shape, tensors[0].device
    index = slots.to(device)[:, None] + width * torch.arange(batch * heads, device=device).view(batch, heads, 1)
    return [part.flatten(0, 2).index_select(0, index.flatten()).view(batch, heads, -1, features) for part in tensors]


def _is_writable(stored: Tensor, new: Tensor) -> bool:
    """Not so if autocast or inference mode was switched since the tensor was stored, or it was loaded elsewhere."""
    frozen = not torch.compiler.is_compiling() and stored.is_inference() and not torch.is_inference_mode_enabled()
    return (stored.dtype, stored.device) == (new.dtype, new.device) and not frozen


def _concat(old: list[Tensor], new: list[Tensor]) -> list[Tensor]:
    return [torch.cat([a.to(b), b], dim=2) for a, b in zip(old, new, strict=True)] if old else new


def _settings_of(config: XPosConfig) -> dict[str, Any]:
    sizes = {"num_hidden_layers": config.num_hidden_layers, "intermediate_size": config.intermediate_size}
    return config.attention_settings() | sizes


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(settings, default=sorted))


def _check_settings(of_cache: dict[str, Any], of_model: dict[str, Any]) -> None:
    if of_cache != of_model:
        names = ", ".join(name for name in of_model if of_model[name] != of_cache.get(name))
        raise ValueError(f"This cache is of a model with other {names}. Use XPosCache(model.config).")


def _copy_into(old: Any, new: Tensor) -> Tensor:
    if old is new:
        return new
    if old is not None and old.shape == new.shape and _is_writable(old, new):
        return old.copy_(new.detach())
    new = new.detach().clone(memory_format=torch.contiguous_format)
    mark_static_address(new)
    return new
