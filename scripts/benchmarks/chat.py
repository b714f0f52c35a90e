"""The benchmark's sections on conversations and on many users."""

import gc
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from types import FunctionType, ModuleType
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedTokenizerFast

from xpos_hf.chat import Conversation
from xpos_hf.cpu.threads import release_cpu_threads
from xpos_hf.serve.engine import Engine
from xpos_hf.serve.jobs import Event, Job
from xpos_hf.serve.sampling import Penalties, Sampler, resolve

from ..measuring import now, peak_mib, seconds, take_turns
from .racing import Bench, Rows

_CHATML = (
    "{% for message in messages %}{{ '<start> ' + message['role'] + '\n' + message['content'] + ' <end>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<start> assistant\n{% endif %}"
)


def held_mib(owner: Any) -> float:
    """Of the tensors that an object keeps, apart from a model's weights."""
    storages = {}
    seen = set()
    waiting = [owner]
    while waiting:
        if isinstance(item := waiting.pop(), torch.Tensor):
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif id(item) not in seen and not isinstance(item, torch.nn.Module | type | ModuleType | FunctionType):
            seen.add(id(item))
            waiting += gc.get_referents(item)
    return sum(storages.values()) / 2**20


def conversation(bench: Bench) -> Rows:
    """Turn 1,000 of a conversation, against turn 20; each has a message of 24 tokens and a reply of 32"""
    yield from late_against_early(bench, 1000, 0)


def remembering(bench: Bench) -> Rows:
    """The same with rereading, at turn 2,000"""
    yield from late_against_early(bench, 2000, bench.length // 4)


def late_against_early(bench: Bench, last_turn: int, reread_tokens: int) -> Rows:
    words = ["<start>", "<end>", "system", "user", "assistant"]
    words += [f"w{index}" for index in range(bench.shape["vocab_size"] - len(words))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_CHATML)
    model = replace(bench, length=max(bench.length, 32)).for_inference("xpos")  # A block must hold the system prompt.
    options: dict[str, Any] = {"reread_tokens": reread_tokens, "max_new_tokens": 32, "pad_token_id": 0}

    def turn(chat: Conversation) -> None:
        chat.send(tokenizer.decode(bench.ids(1, 24)[0]))

    late, early = (Conversation(model, tokenizer, "w1", **options) for _ in range(2))
    for chat, turns in ((late, (last_turn - 1) // bench.shrink), (early, 19)):
        for _ in range(turns - 2):  # As long, but quicker to come by.
            chat.send(tokenizer.decode(bench.ids(1, 55)[0]), max_new_tokens=1)
        for _ in range(2):
            turn(chat)
    memory = [held_mib(chat) + peak_mib(partial(turn, chat), bench.device) for chat in (late, early)]
    times = take_turns({0: partial(seconds, partial(turn, late)), 1: partial(seconds, partial(turn, early))}, 31)
    yield "Time", f"{times[0] * 1000:,.0f} ms", f"{times[1] * 1000:,.0f} ms", f"{times[0] / times[1]:.2f}× time"
    ratio = f"{memory[0] / memory[1]:.2f}× memory"
    yield "Tensors, held and at the peak", f"{memory[0]:,.1f} MiB", f"{memory[1]:,.1f} MiB", ratio


def users(bench: Bench) -> Rows:
    """Eight users at once, with replies of 128 tokens, against the same requests queued, and against Mistral's best"""
    count = max(128 // bench.shrink, 4)
    ours = bench.for_inference("xpos")
    pages = {"num_blocks": 8 * (bench.length // 256 + 1), "max_requests_per_batch": 8, "safety_margin": 0}
    peers = {
        f"{kernel}, {size} tokens a batch": (
            bench.for_inference("mistral", attn_implementation=kernel),
            ContinuousBatchingConfig(max_batch_tokens=size, **pages),
        )
        for kernel, size in (("sdpa", bench.length // 4), ("sdpa", bench.length), ("eager", bench.length // 4))
    }

    def queued(prompts: list[list[int]]) -> None:
        for prompt in prompts:
            ours.generate(torch.tensor([prompt], device=bench.device), max_new_tokens=count, pad_token_id=0)

    def served_seconds(prompts: list[list[int]]) -> float:
        """By the server's engine, without HTTP."""
        config = resolve(ours, {"max_new_tokens": count, "do_sample": False})
        events = SimpleQueue[Event]()
        with Engine(ours, len(prompts), cache_bytes=0) as engine:
            release_cpu_threads()
            start = now()
            for user, ids in enumerate(map(torch.tensor, prompts)):
                sampler = Sampler(ours, config, ids, Penalties({}, 0, 0), seed=0)
                engine.submit(Job(ids, 0, user, user, sampler, count, (), None, False, events.put))
            assert sum(events.get(timeout=600) == "length" for _ in range(len(prompts) * (count + 1))) == len(prompts)
            return now() - start

    def batched_seconds(model: Any, options: Any, prompts: list[list[int]], count: int = count) -> float:
        """As in a server, the manager runs before the requests come, and has the cores to itself."""
        with model.continuous_batching_context_manager(
            GenerationConfig(eos_token_id=-1), True, None, options
        ) as manager:
            release_cpu_threads()
            start = now()
            manager.add_requests(prompts, max_new_tokens=count)
            assert all(len(manager.get_result(timeout=600).generated_tokens) == count for _ in prompts)
            return now() - start

    for unit in (bench.length // 16 or 1, bench.length // 4):
        prompts = [bench.ids(1, unit * (user + 1))[0].tolist() for user in range(8)]
        best = min(peers, key=lambda name: batched_seconds(*peers[name], prompts, count // 4))
        contenders = {
            "ours": partial(served_seconds, prompts),
            "queued": partial(seconds, partial(queued, prompts)),
            f"Mistral ({best})": partial(batched_seconds, *peers[best], prompts),
        }
        times = take_turns(contenders, 3, warm_up=False)
        for name in list(times)[1:]:
            rates = (f"{8 * count / times[key]:,.0f} tokens/s" for key in ("ours", name))
            ratio = f"{times[name] / times['ours']:.2f}× speed"
            yield f"Prompts of {unit} to {8 * unit:,}, {name}", next(rates), next(rates), ratio
