"""Batching, and the caches of earlier requests."""

import queue
import random
from functools import partial

import pytest
import reference
import torch
from helpers import assert_close, random_ids, tiny_model

from xpos_hf import XPosCache
from xpos_hf.serve import engine, scheduler
from xpos_hf.serve.cache_rows import CacheRows
from xpos_hf.serve.engine import Engine
from xpos_hf.serve.jobs import Job
from xpos_hf.serve.prefixes import Prefixes
from xpos_hf.serve.sampling import Penalties, Sampler, resolve


def job_for(model, prompt, count=5, scope=None, client=None, **fields):
    sampler = Sampler(model, resolve(model, {"max_new_tokens": count}), prompt, Penalties({}, 0, 0), None)
    events = queue.SimpleQueue()
    job = Job(
        prompt,
        model.config.num_sink_tokens,
        scope,
        client or object(),
        sampler,
        count,
        (),
        0,
        False,
        events.put,
        **fields,
    )
    job.events = events
    return job


def finished(running, job):
    """Its tokens' log-probabilities."""
    running.submit(job)
    return torch.tensor([scored.logprob for scored in iter(lambda: job.events.get(timeout=60), "length")])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1), (torch.float16, 0.02)])
@pytest.mark.parametrize("scheme", ["xpos", "alibi"])
@torch.no_grad()
def test_rows_of_any_length_and_sinks_take_their_steps_together(dtype, tolerance, scheme):
    model, rows = tiny_model(position_embedding_type=scheme), [(1, 0), (3, 4), (8, 1), (30, 2), (13, 0)]
    ids, expected = random_ids(len(rows), 44), []
    for own, (length, sinks) in zip(ids, rows, strict=True):
        model.config.num_sink_tokens = sinks
        expected.append(reference.logits(model, own)[length : length + 14])
    model, caches = model.to(dtype), [XPosCache(model.config, num_sink_tokens=sinks) for _, sinks in rows]
    for own, (length, _), cache in zip(ids, rows, caches, strict=True):
        model(own[None, :length], cache=cache, logits_to_keep=1)
    steps = torch.stack([own[length : length + 14] for own, (length, _) in zip(ids, rows, strict=True)]).split(1, dim=1)
    batch, logits = CacheRows(), []
    for step in steps[:-1]:
        assert batch.hold(caches) == caches
        logits.append(model(step, cache=batch, logits_to_keep=1).logits)
    for cache in caches:
        batch.give_back(cache)
    logits.append(torch.cat([model(x[None], cache=cache).logits for x, cache in zip(steps[-1], caches, strict=True)]))
    assert_close(torch.cat(logits, dim=1), torch.stack(expected), tolerance)


@pytest.mark.parametrize("training_length", [8, 160])
@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_rows_may_join_leave_and_come_back_at_any_step(training_length, seed):
    """The wider blocks make the rows grow and shrink. A row that leaves goes on alone, or is dropped."""
    model, rng, batch = tiny_model(training_length=training_length), random.Random(seed), CacheRows()
    prompts, texts, expected, members = {}, {}, {}, []
    for index in range(5):
        sinks, ids, model.config.num_sink_tokens = rng.randrange(4), random_ids(230, seed=index), 0
        cache = XPosCache(model.config, num_sink_tokens=sinks)
        model.config.num_sink_tokens = sinks
        length = rng.choice([1, 5, 55, 120, 150])
        texts[cache], expected[cache] = ids[length:].tolist(), list(reference.logits(model, ids)[length:])
        prompts[cache] = ids[None, :length]
    model.config.num_sink_tokens = 0
    for cache, prompt in prompts.items():
        model(prompt, cache=cache, logits_to_keep=1)
    for step in range(70):
        if step == 50 and members:
            del texts[members.pop()]
        if rng.random() < 0.3:
            cache = rng.choice(list(texts))
            batch.give_back(cache)
            members = [x for x in members if x is not cache] if cache in members else [*members, cache]
        groups = [(cache, [cache]) for cache in texts if cache not in members]
        for cache, rows in groups + ([(batch, batch.hold(members))] if members else []):
            logits = model(torch.tensor([[texts[row].pop(0)] for row in rows]), cache=cache, logits_to_keep=1).logits
            assert_close(logits[:, 0], torch.stack([expected[row].pop(0) for row in rows]), 1e-4)


@pytest.mark.parametrize(
    ("fields", "reuses"),
    [
        ({"num_sink_tokens": 2}, True),
        ({"training_length": 512}, True),
        ({"retention_layers": [0]}, True),
        ({"global_layers": [0]}, True),
        ({"blockwise": False}, True),
        ({"lookback_keys": 2}, False),
        ({"prompt_blocks": 2}, False),
    ],
)
def test_a_request_that_extends_an_earlier_one_reads_only_what_is_new_and_is_answered_alike(fields, reuses):
    model, (first, more) = tiny_model(**fields), random_ids(2, 70)
    with Engine(model, 4, 2**30) as running:
        finished(running, earlier := job_for(model, first))
        whole = torch.cat([first, torch.tensor(earlier.generated), more[:3]])
        reworded, guess = torch.cat([first[:-3], more[:9]]), torch.cat([first[:53], more[:9]])
        for prompt, scope, cached in ((whole, None, 74), (reworded, None, 54), (guess, None, 0), (whole, "other", 0)):
            logprobs = finished(running, job := job_for(model, prompt, scope=scope))
            assert job.cached_tokens == cached * reuses
            alone = model.generate(prompt[None], max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
            assert job.generated == alone.sequences[0, -5:].tolist()
            assert_close(logprobs, torch.cat(alone.logits).log_softmax(-1).amax(-1))


@torch.no_grad()
def test_the_caches_stay_within_their_memory_and_the_least_used_goes():
    model, prompts = tiny_model(), random_ids(4, 20)
    caches = [model(prompt[None, :-1]).cache for prompt in prompts]
    size = 2 * 2 * 2 * 8 * 8 * 4 + 19 * 8  # Layers, keys and values, heads, slots and features; and the tokens.
    kept = Prefixes(3 * size)
    for prompt, cache in zip(prompts, caches, strict=True):
        kept.take(None, prompts[0])
        kept.keep(None, prompt[:-1].clone(), cache)
    assert [kept.longest(None, prompt) is not None for prompt in prompts] == [True, False, True, True]


def test_a_long_prompt_lets_others_by_and_ends_within_a_chunk_of_its_clients_going(monkeypatch):
    monkeypatch.setitem(engine._CHUNK_TOKENS, "cpu", 4)
    model, chunks = tiny_model(num_hidden_layers=12), []
    long, short = job_for(model, random_ids(99)), job_for(model, random_ids(3), count=3)

    def on_chunk(_, inputs):
        chunks.append(inputs[0].shape[1])
        if len(chunks) == 1:
            running.submit(short)
        long.is_over = len(chunks) >= 8

    model.model.layers[0].register_forward_pre_hook(on_chunk)
    with Engine(model, 2, 0) as running:
        running.submit(long)
        assert [short.events.get(timeout=60) for _ in range(4)][-1] == "length"
        finished(running, job_for(model, random_ids(2), count=9))
    assert long.events.empty()
    assert chunks[:5] == [4, 3, 1, 4, 1]
    assert sum(count > 2 for count in chunks) <= 6  # Its whole prompt would have been 13.
    assert short.generated == model.generate(short.prompt[None], max_new_tokens=3)[0, -3:].tolist()


def test_a_burst_of_short_prompts_starts_in_its_order_and_within_the_places():
    model, rows, started = tiny_model(), [], []
    model.model.layers[0].register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    jobs, running = [job_for(model, random_ids(60), 30, at) for at in range(12)], Engine(model, 4, 10**6)
    for at, job in enumerate(jobs[:-1]):
        job.deliver = lambda _, at=at: started.append(at)
        running.submit(job)
    with running:
        finished(running, jobs[-1])
    assert (list(dict.fromkeys(started)), max(rows)) == (list(range(11)), 4)


def test_a_least_length_needs_no_end_token():
    model, settings = tiny_model(), {"eos_token_id": [], "min_new_tokens": 2, "max_new_tokens": 3}
    sampler = Sampler(model, resolve(model, settings), random_ids(3), Penalties({}, 0, 0), None)
    assert sampler.choose([], torch.arange(float(model.config.vocab_size))) == model.config.vocab_size - 1


def test_a_job_that_fails_takes_no_other_with_it():
    model = tiny_model()
    bad, good = job_for(model, random_ids(5)), job_for(model, random_ids(6))
    bad.sampler.choose = lambda generated, _: 1 // (len(generated) < 2)
    with Engine(model, 2, 0) as running:
        running.submit(bad)
        assert len(finished(running, good)) == 5
    assert isinstance([bad.events.get() for _ in range(3)][-1], ZeroDivisionError)


def test_large_caches_share_their_room_and_step_apart_from_small_ones(monkeypatch):
    monkeypatch.setattr(engine, "SLOT_TOKENS", 16)
    monkeypatch.setattr(scheduler, "SLOT_TOKENS", 16)
    model, batches = tiny_model(training_length=128), []
    first, second, *small = jobs = [job_for(model, random_ids(length), 6) for length in (40, 41, 3, 4)]
    running = Engine(model, 4, 0)

    def on_call(_, args, kwargs):
        caches = getattr(kwargs["cache"], "_rows", [kwargs["cache"]])
        batches.append([job for job in jobs if any(job.cache is cache for cache in caches)])

    hook = model.register_forward_pre_hook(on_call, with_kwargs=True)
    for job in jobs:
        running.submit(job)
    with running:
        for job in jobs:
            list(iter(lambda job=job: job.events.get(timeout=60), "length"))
    hook.remove()
    for job in jobs:
        assert job.generated == model.generate(job.prompt[None], max_new_tokens=6)[0, -6:].tolist()
    assert {tuple(batch) for batch in batches if first in batch or second in batch} == {(first,), (second,)}
    assert batches.index(small) < batches.index([second])
    assert [first] not in batches[batches.index([second]) :]


@pytest.mark.parametrize("slot_tokens", [4096, 40], ids=["slots", "room for large caches"])
def test_a_client_that_holds_every_slot_gives_way_and_is_answered_alike(monkeypatch, slot_tokens):
    monkeypatch.setattr(scheduler, "SLOT_TOKENS", slot_tokens)
    model, order = tiny_model(training_length=128), []
    greedy = [job_for(model, random_ids(5, seed=at), 48, client="greedy") for at in range(6)]
    late = job_for(model, random_ids(50), 3)

    def note(job, event):
        job.events.put(event)
        order.extend([job] * (event == "length"))
        if job is greedy[0] and len(job.generated) == 10:
            running.submit(late)

    running = Engine(model, 4, 0)
    for job in (*greedy, late):
        job.deliver = partial(note, job)
    for job in greedy:
        running.submit(job)
    with running:
        counts = [len(list(iter(partial(job.events.get, timeout=60), "length"))) for job in (*greedy, late)]
    assert (order[0], counts) == (late, [48] * 6 + [3])
    for job in greedy:
        assert job.generated == model.generate(job.prompt[None], max_new_tokens=48)[0, 5:].tolist()
