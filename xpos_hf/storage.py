"""The three ways in which one layer's part of the cache is stored.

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

    is_initialized = property(lambda self: bool(self.tensors))
    keys = property(lambda self: self.tensors[0] if len(self.tensors) == 2 else None)
    values = property(lambda self: self.tensors[1] if len(self.tensors) == 2 else None)
    state = property(lambda self: self.tensors[0] if len(self.tensors) == 1 else None)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Storage":
        return type(self)([function(tensor) for tensor in self.tensors])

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
        old, new = self.tensors, _stored_columns([key, value], write)
        if not old or torch.is_grad_enabled():  # Autograd needs the tensors that it has saved to stay as they are.
            self.tensors = self.buffers = _concat(old, new)
        else:
            start, stop = old[0].shape[2], old[0].shape[2] + new[0].shape[2]
            if stop > self.buffers[0].shape[2] or not is_writable(self.buffers[0], key):
                size = min(stop + stop // 8 + 64, write.max_keys if stop <= write.max_keys else 2 * stop)
                self.buffers = [torch.nn.functional.pad(part.to(key), (0, 0, 0, size - start)) for part in old]
            for buffer, part in zip(self.buffers, new, strict=True):
                buffer[:, :, start:stop] = part
            self.tensors = [buffer[:, :, :stop] for buffer in self.buffers]
        return self.tensors if write.columns is None else _concat(old, [key, value])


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
    index = slots.to(tensors[0].device)[:, None, :, None].expand(-1, tensors[0].shape[1], -1, tensors[0].shape[3])
    return [part.gather(2, index) for part in tensors]


def is_writable(stored: Tensor, new: Tensor) -> bool:
    """Not so if autocast or inference mode was switched since the tensor was stored."""
    frozen = not torch.compiler.is_compiling() and stored.is_inference() and not torch.is_inference_mode_enabled()
    return stored.dtype == new.dtype and not frozen


def _stored_columns(new: list[Tensor], write: Write) -> list[Tensor]:
    return new if write.columns is None else [write.columns.select(part, dim=2) for part in new]


def _concat(old: list[Tensor], new: list[Tensor]) -> list[Tensor]:
    return [torch.cat([a.to(b), b], dim=2) for a, b in zip(old, new, strict=True)] if old else new
