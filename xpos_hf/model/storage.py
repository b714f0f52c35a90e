"""The ways in which one layer's part of the cache is stored.

A pass fills a new storage, made from the last one. That one stays valid, so a failed call can go back to it.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .history import Write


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


class AppendStorage(Storage):
    """Keeps every key. Its tensors are the start of larger `buffers`, so that a step copies nothing."""

    def __init__(self, tensors: Sequence[Tensor] = (), buffers: Sequence[Tensor] = ()) -> None:
        super().__init__(tensors)
        self.buffers = list(buffers or tensors)

    def update(self, key: Tensor, value: Tensor, write: Write) -> Sequence[Tensor]:
        """Store new keys and values, and return the earlier ones followed by them."""
        old = self.tensors
        stop = (old[0].shape[2] if old else 0) + key.shape[2]
        room = 0 if not old else min(stop + stop // 8 + 64, write.max_keys if stop <= write.max_keys else 2 * stop)
        self._append(_stored_columns([key, value], write), room)
        return self.tensors if write.columns is None else _concat(old, [key, value])

    def backup(self) -> Storage:
        return self

    def _append(self, new: list[Tensor], room: int) -> None:
        """If the buffers are too small, new ones get `room` slots."""
        start = self.tensors[0].shape[2] if self.tensors else 0
        stop = start + new[0].shape[2]
        if not room or torch.is_grad_enabled():  # Autograd needs the tensors that it has saved to stay as they are.
            self.tensors = self.buffers = _concat(self.tensors, new)
            return
        if not self.buffers or stop > self.buffers[0].shape[2] or not is_writable(self.buffers[0], new[0]):
            self.buffers = [part.new_empty(*part.shape[:2], room, part.shape[3]) for part in new]
            for buffer, part in zip(self.buffers, self.tensors, strict=False):
                buffer[:, :, :start] = part
        for buffer, part in zip(self.buffers, new, strict=True):
            buffer[:, :, start:stop] = part
        self.tensors = [buffer[:, :, :stop] for buffer in self.buffers]


class Archive(AppendStorage):
    """The keys and values of every column, for look-back. It stands beside a layer's storage of its two blocks."""

    def extend(self, key: Tensor, value: Tensor, final_length: int) -> Sequence[Tensor]:
        """Room is made for the whole call at once, and for the reply after it."""
        self._append([key, value], final_length + final_length // 16 + 256)
        return self.tensors

    def truncated(self, length: int | None = None) -> "Archive":
        return Archive([tensor[:, :, :length] for tensor in self.tensors], self.buffers)


class RingStorage(Storage):
    """Keeps two blocks and the sinks. A step overwrites the oldest key, and touches no other."""

    def __init__(self, tensors: Sequence[Tensor] = (), shared: bool = False) -> None:
        super().__init__(tensors)
        self._shared = shared  # Whether the tensors are another kind of storage's, and so must not be overwritten.
        self._overwritten: list[tuple[Tensor, Tensor, Tensor]] = []

    def update(self, key: Tensor, value: Tensor, write: Write) -> Sequence[Tensor]:
        """Store new keys and values, and return those that the new queries may see."""
        if write.kept is not None:
            old, visible = self.tensors, _concat(self.tensors, [key, value])
            stored = visible if write.columns is None else _concat(old, _stored_columns([key, value], write))
            self.tensors = gather_slots(stored, write.kept)
            return visible
        assert write.slot is not None
        if self._shared or not is_writable(self.tensors[0], key):
            self.tensors = [part.to(key, copy=True, memory_format=torch.contiguous_format) for part in self.tensors]
        index = write.slot.to(key.device).view(-1, 1, 1, 1).expand_as(key)
        for tensor, new in zip(self.tensors, (key, value), strict=True):
            self._overwritten.append((tensor, index, tensor.gather(2, index)))
            tensor.scatter_(2, index, new)
        return self.tensors

    def undo(self) -> None:
        for tensor, index, old in self._overwritten:
            tensor.scatter_(2, index, old)


def gather_slots(tensors: Sequence[Tensor], slots: Tensor) -> list[Tensor]:
    """Whole rows of features are copied at a time, which is several times as fast as `gather`."""
    (batch, heads, width, features), device = tensors[0].shape, tensors[0].device
    index = slots.to(device)[:, None] + width * torch.arange(batch * heads, device=device).view(batch, heads, 1)
    return [part.flatten(0, 2).index_select(0, index.flatten()).view(batch, heads, -1, features) for part in tensors]


def is_writable(stored: Tensor, new: Tensor) -> bool:
    """Not so if autocast or inference mode was switched since the tensor was stored."""
    frozen = not torch.compiler.is_compiling() and stored.is_inference() and not torch.is_inference_mode_enabled()
    return stored.dtype == new.dtype and not frozen


def _stored_columns(new: list[Tensor], write: Write) -> list[Tensor]:
    return new if write.columns is None else [write.columns.select(part, dim=2) for part in new]


def _concat(old: list[Tensor], new: list[Tensor]) -> list[Tensor]:
    return [torch.cat([a.to(b), b], dim=2) for a, b in zip(old, new, strict=True)] if old else new
