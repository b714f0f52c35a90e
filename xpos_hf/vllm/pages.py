"""Which pages a request holds: those of its sinks, of its last two blocks, and of the chunk in flight."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_utils import resolve_block_hashes
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager


class PageManager(FullAttentionManager):
    """Manages the KV-cache pages of blockwise attention. vLLM calls a page a block, and its size `block_size`."""

    supports_fine_grained_hash_lookup = False

    @dataclass(frozen=True, kw_only=True, slots=True)
    class Params(FullAttentionManager.Params):
        size: int  # That of the model's blocks.
        sinks: int

        def unseen_pages(self, position: int, page: int) -> range:
            """Return the pages that the token at `position`, and so every later token, cannot attend to."""
            return range(cdiv(self.sinks, page), (position // self.size - 1) * self.size // page)

    @classmethod
    def max_admission_blocks(cls, config: Any, block_size: int, max_in_flight_tokens: int, max_model_len: int) -> int:
        recent = min(2 * config.params.size + max_in_flight_tokens, max_model_len)
        return cdiv(config.params.sinks, block_size) + cdiv(recent, block_size) + 1

    def remove_skipped_blocks(self, request_id: str, processed_computed_tokens: int, *_: Any, **__: Any) -> None:
        unseen = self.manager_config.params.unseen_pages(processed_computed_tokens, self.block_size)
        self._remove_blocks_in_range(request_id, unseen.start, unseen.stop)

    @classmethod
    def find_longest_cache_hit(
        cls,
        block_hashes: Any,
        max_length: int,
        kv_cache_group_ids: list[int],
        block_pool: Any,
        block_size: int,
        manager_config: Any,
        alignment_tokens: int,
        **_: Any,
    ) -> tuple[tuple[list[Any], ...], int]:
        """A hit needs only the pages that its next token sees. The others may have been given away long ago."""
        options = {"supports_fine_grained_hash_lookup": False, "alignment_tokens": alignment_tokens}
        hashes = resolve_block_hashes(block_hashes, block_pool.hash_block_size, block_size, **options)
        found = [
            block_pool.get_cached_block(hashes[at], kv_cache_group_ids)
            for at in range(min(len(hashes), max_length // block_size))
        ]
        missing = [0, *accumulate(not pages for pages in found)]  # How many, before each page.
        for count in range(len(found), 0, -1):
            unseen = manager_config.params.unseen_pages(count * block_size, block_size)
            if missing[count] == (missing[unseen.stop] - missing[unseen.start] if unseen else 0):
                nothing = [block_pool.null_block] * len(kv_cache_group_ids)
                hit = [nothing if at in unseen else found[at] for at in range(count)]
                return tuple(map(list, zip(*hit, strict=True))), count * block_size
        return tuple([] for _ in kv_cache_group_ids), 0

    def get_num_common_prefix_blocks(self, running_request_id: str) -> int:
        """Turn off cascade attention, which assumes that every request attends to all of a shared prefix."""
        return 0
