"""Continuous batching. Transformers schedules the requests and hands out pages; the model decides what they hold.

To the batching manager this is a sliding-window model, so each request gets a bounded number of pages. The manager's
own indices would evict the sinks, so the pages are addressed here: first a request's sinks, then a ring of two blocks.
"""

import copy
import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, ContinuousBatchingManager

from .compat import modeling_outputs
from .planning import Plan, prefill_widths
from .positions import BlockRule, History, Positions
from .rereading import shorten

# Unless told otherwise, the pages are sized for at most so many requests and tokens. Others wait their turn.
REQUESTS_AT_ONCE, _TOKENS_AT_ONCE = 16, 65_536

# A CPU gains nothing from longer chunks of a prompt, and each one holds up the other requests' next token.
_CPU_BATCH_TOKENS = 1024


def refusal(config: Any) -> str | None:
    """Why a model cannot be batched continuously, if it cannot."""
    causes = {"Retention": config.retention_layers, "Look-back": config.lookback_keys}
    cause = next((name for name, is_on in (causes | {"Full attention": not config.blockwise}).items() if is_on), None)
    return cause and f"{cause} does not work with continuous batching, whose pages hold two blocks. Use generate()."


def check_prompt(config: Any, ids: list[int]) -> None:
    if not len(ids):
        raise ValueError("The prompt is empty.")
    if min(ids) < 0 or max(ids) >= config.vocab_size:
        raise ValueError(f"The prompt has a token outside the model's vocabulary of {config.vocab_size}.")


def start_batching(model: Any, generation_config: Any, options: Any, hints: Any) -> "Manager":
    if reason := refusal(model.config):
        raise ValueError(reason)
    settings = generation_config or model.generation_config
    sinks, budget = getattr(settings, "num_sink_tokens", None), getattr(settings, "reread_tokens", None)
    BlockRule.from_config(model.config, sinks)
    model.config.reread_budget(budget)
    if (kept := getattr(model, "_cached_continuous_batching_manager", None)) is not None:
        kept.generation_config.num_sink_tokens, kept.generation_config.reread_tokens = sinks, budget
        return kept
    options = copy.deepcopy(options) or ContinuousBatchingConfig()
    compiles = options.varlen_compile_config or options.decode_compile_config or options.default_compile_level
    if compiles or options.use_async_batching or any(options.cuda_graph_booleans):
        raise ValueError("xPos models batch continuously without CUDA graphs, compiling or asynchronous batching.")
    options.use_cuda_graph = options.use_async_batching = False
    if options.max_batch_tokens is None and model.device.type == "cpu":
        options.max_batch_tokens = _CPU_BATCH_TOKENS
    if options.num_blocks is None and getattr(options, "num_sectors", None) is None:
        longest = hints.max_prompt_length + hints.max_generated_length if hints and hints.max_generated_length else None
        tokens = min(longest or math.inf, _window(model.config))
        at_once = min(REQUESTS_AT_ONCE, max(_TOKENS_AT_ONCE // tokens, 1))
        requests = options.max_requests_per_batch or min(getattr(hints, "num_requests", 0) or math.inf, at_once)
        pages = math.ceil(tokens / options.page_size)
        options.num_blocks, options.max_requests_per_batch = requests * pages, requests
        options.safety_margin = options.safety_margin or 0.0  # Every request has room.
    return Manager(model, settings, options, hints)


def _window(config: Any) -> int:
    return 3 * config.attention_block_size  # A request may have a block of sinks.


class Manager(ContinuousBatchingManager):
    """Its `add_request` also takes `num_sink_tokens` and `reread_tokens`."""

    def __init__(self, model: Any, settings: Any, options: Any, hints: Any) -> None:
        settings = copy.deepcopy(settings)  # They may be the model's own.
        settings.eos_token_id = -1 if settings.eos_token_id is None else settings.eos_token_id
        super().__init__(PagedModel(model, self), settings, options, hints)
        self.logit_processor.supported_keys["num_sink_tokens"] = int
        # An error in a batch fails all of its requests. This check is the one place where a request can fail alone.
        self._check_keywords, self.logit_processor.check_kwargs = self.logit_processor.check_kwargs, self._check_request

    def add_request(self, input_ids: list[int], *args: Any, **kwargs: Any) -> Any:
        config, settings = self.model.config, vars(self.generation_config) | kwargs
        kwargs.pop("reread_tokens", None)
        try:
            check_prompt(config, input_ids)
            BlockRule.from_config(config, settings.get("num_sink_tokens"))
            if budget := config.reread_budget(settings.get("reread_tokens")):
                short = shorten(torch.tensor(input_ids), config, budget, settings.get("num_sink_tokens"))
                input_ids, kwargs["num_sink_tokens"] = short.ids.tolist(), short.pinned
        except ValueError as error:
            kwargs["refusal"] = str(error)
        return super().add_request(input_ids, *args, **kwargs)

    def start(self) -> None:
        self.model.before_batching()
        super().start()

    def _check_request(self, kwargs: dict[str, Any]) -> None:
        if "refusal" in kwargs:
            raise ValueError(kwargs["refusal"])
        self._check_keywords(kwargs)


class Request(NamedTuple):
    """One request's part in a batch."""

    place: int
    first_column: int
    past: int  # How many of its tokens came in earlier batches, and how many come now.
    new: int
    rule: BlockRule
    pages: list[int]


class PagedModel:
    """The model as the batching manager sees it."""

    def __init__(self, model: Any, manager: Manager) -> None:
        self._model, self._manager, self.config = model, manager, copy.deepcopy(model.config)
        self.config.sliding_window = _window(model.config)
        self.config._attn_implementation = "flash_attention_2"  # The one kind for which the manager builds no masks.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_cached_continuous_batching_manager":  # The model looks there for a manager that was kept.
            setattr(self._model, name, value)
        else:
            super().__setattr__(name, value)

    def eval(self) -> "PagedModel":
        self._model.eval()
        return self

    def __call__(self, input_ids: Tensor, cache: Any, logits_to_keep: Tensor | None = None, **_: Any) -> Any:
        if logits_to_keep is None:  # The manager asks for the shapes of keys and values.
            for index, layer in enumerate(self._model(input_ids[:, :1], use_cache=True).cache.layers):
                cache.update(layer.keys, layer.values, index, {})
            return None

        allocator, requests, column = cache.layer_to_allocator[0], [], 0
        default_sinks = getattr(self._manager.generation_config, "num_sink_tokens", None)
        scheduled = self._manager.batch_processor.inputs_and_outputs.requests_in_batch
        for index, part in enumerate(scheduled):
            state, count = part.state, part.query_length
            sinks = state.logit_processor_kwargs.get("num_sink_tokens", default_sinks)
            rule, pages = BlockRule.from_config(self._model.config, sinks), allocator.block_table[state.request_id]
            requests.append(Request(index, column, state.position_offset - count, count, rule, pages))
            column += count
            if not part.has_new_token:
                _skip_blocks(state.remaining_prefill_tokens, state.position_offset, rule, self.config)

        # Steps share one pass. Each chunk of a prompt has its own, which needs no padding.
        steps = [request for request in requests if request.new == 1 and request.past]
        chunks = [[request] for request in requests if request.new > 1 or not request.past]
        logits: dict[int, Tensor] = {}
        for rows in [steps] * bool(steps) + chunks:
            ids = torch.stack([input_ids[0, row.first_column : row.first_column + row.new] for row in rows])
            output = self._model(ids, cache=PagedRows(allocator, rows, ids.device), logits_to_keep=1)
            logits |= {row.place: row_logits for row, row_logits in zip(rows, output.logits, strict=True)}
        # The manager reads those with a new token first.
        order = sorted(logits, key=lambda index: (not scheduled[index].has_new_token, index))
        return modeling_outputs.CausalLMOutputWithPast(logits=torch.cat([logits[index] for index in order])[None])


def _skip_blocks(waiting: list[int], position: int, rule: BlockRule, config: Any) -> None:
    """Delete whole blocks' worth of a prompt between the sinks and the part that matters. No later offset changes."""
    start, stop = max(position, rule.sinks), position + len(waiting)
    needed = prefill_widths(config, (stop - 1) % rule.size + 1)[0]
    if (blocks := (stop - needed - start) // rule.size) > 0:
        del waiting[start - position : start - position + blocks * rule.size]


class PagedRows:
    """The pages of some requests with equally many new tokens, standing in for an `XPosCache` during one pass."""

    def __init__(self, allocator: Any, rows: list[Request], device: torch.device) -> None:
        self._allocator, rule, count = allocator, max(row.rule for row in rows), rows[0].new
        past, sinks = torch.tensor([[row.past, row.rule.sinks] for row in rows]).split(1, dim=1)

        # Only the keys that a row's first new token sees are gathered, so one rule serves rows with unequal sinks.
        window_start = rule.window_start(_in_one_document(past))
        sinks_apart = torch.minimum(sinks, window_start)
        column = torch.arange(int((sinks_apart + past - window_start).max()))
        cached = torch.where(column < sinks_apart, column, column - sinks_apart + window_start)
        cached, new = cached.masked_fill(cached >= past, -1), past + torch.arange(count)

        position = torch.cat([cached.clamp(min=0), new], dim=1)
        slot = torch.where(position < sinks, position, sinks + (position - sinks) % (2 * rule.size))
        widest = max(len(row.pages) for row in rows)
        pages = torch.tensor([row.pages + [0] * (widest - len(row.pages)) for row in rows])
        page_size = allocator.tokens_per_page
        address = pages.gather(1, slot // page_size) * allocator.block_physical_stride + slot % page_size
        heads = allocator.num_key_value_heads
        self._read = (address[:, None] * heads + torch.arange(heads)[:, None]).to(device)
        # Of a long chunk, only the sinks and the end are stored, since the ring would overwrite the rest.
        self._stored = ((new < sinks) | (new >= past + count - 2 * rule.size)).flatten().nonzero()[:, 0].to(device)
        self._write = address[:, -count:].flatten().to(device)[self._stored]

        # While a history records, the plan evicts and skips nothing.
        last, slots = _in_one_document((past - 1).to(device)), _in_one_document(cached.to(device))
        empty = History.empty(rule, len(rows), device)
        self._history = empty.replace(recording="all", length=int(past.max()), last=last, slots=slots)

    def transaction(self) -> AbstractContextManager[None]:
        return nullcontext()

    def is_recording_past(self) -> bool:
        return True

    def history_for(self, *_: Any) -> History:
        return self._history

    def stage(self, _: Plan) -> list["_LayerPages"]:
        views = self._allocator._kv_token_views  # noqa: SLF001 (its own update would evict the sinks)
        return [_LayerPages(views[layer], self._read, self._stored, self._write) for layer in sorted(views)]


def _in_one_document(position: Tensor) -> Positions:
    return Positions(position, torch.zeros_like(position), position)


class _LayerPages(NamedTuple):
    pools: tuple[Tensor, Tensor]  # The keys and values of all requests, [addresses, kv_heads, head_dim].
    read: Tensor  # [rows, kv_heads, keys]
    stored: Tensor
    write: Tensor
    archive: None = None

    def update(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """As a storage's: store new keys and values, and return the earlier ones followed by them."""
        visible = []
        for pool, new in zip(self.pools, (key, value), strict=True):
            gathered = pool.flatten(0, 1).index_select(0, self.read.flatten()).view(*self.read.shape, -1)
            gathered[:, :, -new.shape[2] :] = new
            pool.index_copy_(0, self.write, new.transpose(1, 2).flatten(0, 1)[self.stored].to(pool.dtype))
            visible.append(gathered)
        return visible
