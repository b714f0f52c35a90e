"""A global layer: a query at m sees its whole document so far, and nothing is rotated, decayed or biased.

    score = q · k · 0.2 · ln(m + 2) / √d

The factor keeps the softmax sharp as the keys grow in number (Nakanishi, 2025, arXiv 2501.19399). Such layers among
local ones are the layout of RNoPE-SWA (arXiv 2501.18795) and SWAN-GPT (arXiv 2504.08719).
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .attention_kernels import Attended
from .layouts import QUERIES_IN_A_STRIP, BlockByBlock, Kernel, Layout, TileLayout, Tiles, prefers_no_mask
from .planning import Plan, Visibility
from .positions import BlockRule, Positions
from .rotation import PositionEncoding
from .sequences import Sequences
from .varlen import Varlen

# The other layers' layouts serve here too, with each document as one block.
_WHOLE_DOCUMENT = BlockRule(size=2**48, sinks=0, blockwise=False)


def sharpening(position: Tensor, dtype: torch.dtype) -> Tensor:
    """What multiplies the query at each position."""
    return 0.2 * (position + 2).to(dtype).log()


class GlobalLayout:
    """It serves as a `Layout`."""

    query_cos_sin = None
    key_cos_sin = None

    def __init__(self, plan: Plan, layer: int, encoding: PositionEncoding, implementation: str, weights: bool) -> None:
        queries = plan.queries(layer)
        self._factor = sharpening(queries.position, encoding.log_decay.dtype)[:, None, :, None]
        self._layout = _choose(plan, queries, encoding._replace(rotates=False), implementation, weights)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, fetched: None) -> Attended:
        if self._layout is None:
            return torch.zeros_like(query).transpose(1, 2), None
        query = (query * self._factor.to(query.device)).to(query.dtype)
        return self._layout.attend(query, key, value, dropout, None)


def _choose(
    plan: Plan, queries: Positions, encoding: PositionEncoding, implementation: str, weights: bool
) -> Layout | Varlen | None:
    """`None` for a chunk of which only the keys are needed."""
    view = Visibility(_WHOLE_DOCUMENT, queries, plan.tokens, _keys_of(plan))
    kernel: Kernel = "eager_with_weights" if weights else "eager" if implementation == "eager" else "sdpa"
    is_square = queries.seq_len == view.keys.seq_len
    if kernel == "sdpa" and is_square and plan.starts_at_0 and not plan.padded:
        return _Rows(view, encoding, plan, kernel, is_causal=True)
    if plan.tokens.seq_len == 1 or weights:
        return _Rows(view, encoding, plan, kernel)
    if implementation == "xpos_varlen":
        return Varlen(view, encoding, plan)
    if torch.compiler.is_compiling():
        return _Rows(view, encoding, plan, kernel)

    in_one_document = queries.is_real & (queries.document_start == 0)
    is_read, is_plain = plan.sync.to_host(queries.is_real.any(), in_one_document.all())
    if not is_read and not torch.is_grad_enabled():
        return None
    if kernel == "sdpa" and is_square and is_plain:
        return _Rows(view, encoding, plan, kernel, is_causal=True)
    if kernel == "sdpa" and is_read and prefers_no_mask(view):
        found = Sequences.of(view, joins_first_blocks=False)
        return BlockByBlock(view, encoding, plan, found, *plan.sync.to_host(found.is_last.sum()))
    return _Rows(view, encoding, plan, kernel)


def _keys_of(plan: Plan) -> Positions:
    """Every column up to the pass's last. Only their order matters, so a row counts as one document."""
    assert plan.after.archive is not None
    position = plan.after.archive[:, : plan.after.archive.shape[1] - plan.columns_to_come]
    column = torch.arange(position.shape[1], device=position.device)
    return Positions(position, position.new_zeros(()).expand_as(position), column.where(position >= 0, -1))


class _Rows(TileLayout):
    """Each row is a tile, plainly causal or under a mask. Eager attention takes a strip of queries at a time."""

    def __init__(
        self, view: Visibility, encoding: PositionEncoding, plan: Plan, kernel: Kernel, is_causal: bool = False
    ) -> None:
        super().__init__(view, encoding, plan, kernel)
        if kernel != "eager" or torch.compiler.is_compiling():
            self._groups = [Tiles(self.queries, self.keys, None if is_causal else self._mask(self.queries), None)]

    def tiles(self) -> Iterator[Tiles]:
        if self._groups:
            yield from self._groups
            return
        column = self.queries.column
        index = torch.arange(column.numel(), device=column.device).view_as(column)
        for strip in index.split(QUERIES_IN_A_STRIP, dim=1):
            queries = self.queries.map(lambda field, strip=strip: field.take(strip))  # type: ignore[misc]
            yield Tiles(queries, self.keys, self._mask(queries), None, strip)

    def _merge(self, results: list[Tensor]) -> Tensor:
        return (results[0] if len(results) == 1 else torch.cat(results, dim=2)).transpose(1, 2)

    def _mask(self, queries: Positions) -> Tensor:
        visible = self._visible(queries, self.keys)
        return torch.where(visible[:, None], visible.new_zeros((), dtype=self.encoding.dtype), -torch.inf)
