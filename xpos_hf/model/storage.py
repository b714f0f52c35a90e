"""The tensors that the cache holds for one layer.

Each pass through the layers fills a new storage object. The previous object stays valid, or can be restored, so that a
failed call leaves the cache unchanged.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from .attention_kernels import beside
from .history import Write
from .positions import ALL_TOKENS


class Storage:
    """`keys` and `values`, `[batch, kv_heads, slots, head_dim]`, or a retention `state`, `[batch, heads, d, d]`."""

    supports_early_init = False
    buffers: Sequence[Tensor] = ()

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        self.tensors = list(tensors)
        self.archive: Archive | None = None  # With look-back, the keys that the blocks have dropped too.

    is_initialized = property(lambda self: bool(self.tensors))
    keys = property(lambda self: self.tensors[0] if len(self.tensors) == 2 else None)
    values = property(lambda self: self.tensors[1] if len(self.tensors) == 2 else None)
    state = property(lambda self: self.tensors[0] if len(self.tensors) == 1 else None)

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        mapped = type(self)([function(tensor) for tensor in self.tensors])
        return mapped.with_archive(self.archive and self.archive.map(function))

    def with_archive(self, archive: "Archive | None") -> Self:
        self.archive = archive
        return self

    def truncated(self, length: int) -> "Storage":
        """Return a storage without the tokens from `length` on. Their slots stay, and the history marks them empty."""
        return copy.copy(self).with_archive(self.archive and self.archive.truncated(length))

    def evicted(self, kept: Tensor) -> "Storage":
        """Return a storage with only the slots `kept`."""
        return RingStorage(gather_slots(self.tensors, kept)).with_archive(self.archive)

    def backup(self) -> "Storage":
        """A storage that no later pass overwrites. Appending overwrites nothing, and so needs no copy."""
        return type(self)([tensor.clone() for tensor in self.tensors]).with_archive(self.archive)

    def undo(self) -> None:
        """Restore what `update` overwrote in the storage that this one was made from."""


class KeyStorage(Storage):
    entering = ALL_TOKENS  # The tokens that enter this layer, of the `seq_len` in the pass.
    seq_len = 0
    earlier: "AppendStorage | None" = None  # The storage that this one was made from, until `update` is called.

    def update(self, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        """Store new keys and values, and return them with the cached ones, in the order of `Plan.keys`."""
        if self.archive is not None:
            self.archive.update(key, value)
        # All layers share one history, so skipped tokens take slots too. No output that is used sees these zeros.
        key = self.entering.spread(key, self.seq_len, dim=2)
        value = self.entering.spread(value, self.seq_len, dim=2)
        visible = self._store([key, value])
        self.earlier = None
        return visible

    def _store(self, new: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError


class AppendStorage(KeyStorage):
    """Keeps every key. Its tensors are the start of larger `buffers`, so that a step copies nothing."""

    _is_backed_up = False

    def __init__(self, tensors: Sequence[Tensor] = (), buffers: Sequence[Tensor] = (), likely_length: int = 0) -> None:
        super().__init__(tensors)
        self.buffers = list(buffers or tensors)
        self._likely_length = likely_length

    def backup(self) -> Storage:
        self._is_backed_up = True
        return self

    def move_to(self, copies: list[Tensor], will_be_overwritten: bool = False) -> None:
        """Replace this storage's tensors by views of a later storage's `copies`, so that memory does not hold both."""
        same_kind = self.tensors and (self.keys.dtype, self.keys.device) == (copies[0].dtype, copies[0].device)
        if same_kind and not (will_be_overwritten and self._is_backed_up):
            self.tensors = [part[:, :, : self.keys.shape[2]] for part in copies]
            self.buffers = copies

    def _store(self, new: list[Tensor]) -> list[Tensor]:
        start = self.tensors[0].shape[2] if self.tensors else 0
        stop = start + new[0].shape[2]
        if not (room := self._room(stop)) or torch.is_grad_enabled():  # Autograd's saved tensors must stay as they are.
            self.tensors = self.buffers = _concat(self.tensors, new)
            return self.tensors
        if not self.buffers or stop > self.buffers[0].shape[2] or not is_writable(self.buffers[0], new[0]):
            self.buffers = [part.new_empty(*part.shape[:2], room, part.shape[3]) for part in new]
            for buffer, part in zip(self.buffers, self.tensors, strict=False):
                buffer[:, :, :start] = part
            if self.earlier:
                self.earlier.move_to(self.buffers)
        for buffer, part in zip(self.buffers, new, strict=True):
            buffer.narrow(2, start, stop - start).copy_(part)
        self.tensors = [buffer.narrow(2, 0, stop) for buffer in self.buffers]
        return self.tensors

    def _room(self, length: int) -> int:
        """The size of any new buffers. A first call gets none, since it may be the last."""
        limit = self._likely_length if length <= self._likely_length else 2 * length
        return min(length + length // 32 + 64, limit) if self.tensors else 0


class Archive(AppendStorage):
    """The keys and values of every token: a global layer's storage, and look-back's beside its two blocks."""

    @classmethod
    def after(cls, last: Storage, final_length: int) -> "Archive":
        """Make the archive that a pass fills, in a call that ends at `final_length` tokens."""
        return cls(last.tensors, last.buffers, final_length)

    def truncated(self, length: int) -> "Archive":
        return Archive([tensor[:, :, :length] for tensor in self.tensors], self.buffers)

    def evicted(self, kept: Tensor) -> "Archive":
        return self

    def _room(self, length: int) -> int:
        """The size of any new buffers: enough for the whole call at once, and for a reply after it."""
        return self._likely_length + self._likely_length // 16 + 256


class RingStorage(KeyStorage):
    """Keeps two blocks and the sinks. A step overwrites the oldest key, and touches no other."""

    needs_undo = True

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
            self.tensors = gather_slots(visible, self._write.kept)
            return visible
        assert self._write.slot is not None
        if self._shared or not is_writable(self.tensors[0], new[0]):
            self.tensors = [part.to(new[0], copy=True, memory_format=torch.contiguous_format) for part in self.tensors]
            if self.earlier:
                self.earlier.move_to(self.tensors, will_be_overwritten=True)
        index = beside(new[0], self._write.slot).expand_as(new[0])
        for tensor, part in zip(self.tensors, new, strict=True):
            if self.needs_undo:
                self._overwritten.append((tensor, index, tensor.gather(2, index)))
            tensor.scatter_(2, index, part)
        return self.tensors


def gather_slots(tensors: Sequence[Tensor], slots: Tensor) -> list[Tensor]:
    """Select slots of each tensor. Copying whole feature vectors is several times as fast as `gather`."""
    batch, heads, seq_len, features = tensors[0].shape
    device = tensors[0].device
    index = slots.to(device)[:, None] + seq_len * torch.arange(batch * heads, device=device).view(batch, heads, 1)
    return [part.flatten(0, 2).index_select(0, index.flatten()).view(batch, heads, -1, features) for part in tensors]


def is_writable(stored: Tensor, new: Tensor) -> bool:
    """Whether `new` can be written into `stored` in place.

    It cannot if autocast or inference mode has been switched since `stored` was made, or if that is on another device.
    """
    frozen = not torch.compiler.is_compiling() and stored.is_inference() and not torch.is_inference_mode_enabled()
    return (stored.dtype, stored.device) == (new.dtype, new.device) and not frozen


def _concat(old: list[Tensor], new: list[Tensor]) -> list[Tensor]:
    return [torch.cat([a.to(b), b], dim=2) for a, b in zip(old, new, strict=True)] if old else new
