"""One decoding step for several sequences, each with a cache of its own."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..model.cache import XPosCache
from ..model.history import History
from ..model.layouts import LayerTokens
from ..model.planning import Plan, plan_passes
from ..model.positions import Positions


class CacheRows:
    """Stands in for one `XPosCache`. Each row's cache takes its token as if it were alone, and shows what it holds."""

    def __init__(self, caches: Sequence[XPosCache]) -> None:
        self._caches = caches

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with ExitStack() as transactions:
            for cache in self._caches:
                transactions.enter_context(cache.transaction())
            yield

    def is_recording_past(self) -> bool:
        return True

    def history_for(self, decoder: Any, inputs: Tensor) -> History:
        """It has only the earlier keys that each row sees, so one rule serves rows with unequal sinks."""
        self._plans = []
        lasts = []
        slots = []
        for cache, token in zip(self._caches, inputs[:, None], strict=True):
            [plan] = plan_passes(decoder.config, token, cache.history_for(decoder, token), outputs=1)
            rule, _, _, query, keys = LayerTokens.of(plan, 0)
            slots.append(keys.masked(rule.visible(query, keys)[:, 0] & (keys.column != query.column)))
            self._plans.append(plan)
            lasts.append(plan.before.last)
        rule = max(plan.before.rule for plan in self._plans)
        length = max(cache.get_seq_length() for cache in self._caches)
        # While a history records, a plan evicts nothing, and only appends the new keys.
        return History.empty(rule, len(lasts), inputs.device).replace(
            recording="all", length=length, last=_stacked(lasts), slots=_stacked(slots)
        )

    def stage(self, plan: Plan) -> list["_LayerRows"]:
        storages = [cache.stage(own) for cache, own in zip(self._caches, self._plans, strict=True)]
        buffers: list[Tensor] = []  # The layers use them in turn.
        return [_LayerRows(layer, plan.after.slots.seq_len, buffers) for layer in zip(*storages, strict=True)]


def can_batch(config: Any) -> bool:
    """The other kinds of model keep more than two blocks, or something else."""
    return not config.retention_layers and not config.keeps_every_key


def _stacked(rows: list[Positions]) -> Positions:
    fields = zip(*rows, strict=True)
    return Positions(*(pad_sequence([x[0] for x in field], batch_first=True, padding_value=-1) for field in fields))


class _LayerRows:
    def __init__(self, storages: Sequence[Any], seq_len: int, buffers: list[Tensor]) -> None:
        self._storages = storages
        self._seq_len = seq_len
        self._buffers = buffers

    def update(self, key: Tensor, value: Tensor) -> list[Tensor]:
        if not self._buffers:
            self._buffers += [new.new_zeros(*new.shape[:2], self._seq_len, new.shape[3]) for new in (key, value)]
        for row, storage in enumerate(self._storages):
            for buffer, stored in zip(self._buffers, storage.update(key[row, None], value[row, None]), strict=True):
                buffer[row, :, : stored.shape[2]] = stored[0]
        for buffer, new in zip(self._buffers, (key, value), strict=True):
            buffer[:, :, -1:] = new
        return self._buffers
