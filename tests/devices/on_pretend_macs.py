"""MPS lacks some operators and float64, and only one thread may call it."""

import functools
import queue
import threading
from contextlib import nullcontext
from importlib.resources import files

import pretend
import pytest
import torch
import yaml
from helpers import as_if_wide, left_padded, random_ids, tiny_model
from pretend import calls_of
from pretend_models import GPU, KINDS, moved

from xpos_hf.serve.engine import Engine
from xpos_hf.serve.jobs import Job
from xpos_hf.serve.sampling import Penalties, Sampler, resolve

pytest_plugins = ["pretend_models"]

_RUNS_ON_MPS = {
    "MPS",
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
}


@functools.cache
def dispatch_table():
    """The installed torch's own list of its operators, with the back ends of each."""
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text(encoding="utf-8")
    return {entry["func"].partition("(")[0]: entry for entry in yaml.safe_load(text)}


def runs_on_mps(name):
    entry = dispatch_table()[name]
    back_ends = {key for keys in entry.get("dispatch", {}) for key in keys.split(", ")}
    if "structured_delegate" in entry:
        return bool(back_ends & _RUNS_ON_MPS) or runs_on_mps(entry["structured_delegate"])
    return bool(back_ends & _RUNS_ON_MPS) or not (back_ends or "ufunc_inner_loop" in entry)


def missing_on_mps(work):
    calls = calls_of(work)
    assert calls
    names = {function.name().removeprefix("aten::") for function, _ in calls}
    wide = {f"{function.name()} in float64" for function, dtypes in calls if dtypes & {torch.float64, torch.complex128}}
    return {name for name in names if not runs_on_mps(name)} | wide


def test_what_mps_lacks_is_noticed():
    x, index = torch.ones(3, device=GPU), torch.zeros(1, dtype=torch.long, device=GPU)
    assert missing_on_mps(lambda: (x[index] + 1, x.double())) == {"aten::_to_copy in float64"}
    assert missing_on_mps(lambda: x.take(index)) == {"take"}


@pytest.mark.parametrize("fields", [*KINDS, {"attn_implementation": "eager"}, {"reread_tokens": 3}], ids=str)
@pytest.mark.parametrize("blocks", [nullcontext, as_if_wide])
def test_training_prefill_and_decoding_use_only_its_operators(fields, blocks):
    model, (ids, mask) = tiny_model(**fields).to(GPU), left_padded([random_ids(9).repeat(5), random_ids(6)])

    def work():
        for width in (8, 45):
            rows = {"input_ids": ids[:, -width:], "labels": ids[:, -width:], "use_cache": False}
            for given in ({}, {"attention_mask": mask[:, -width:]}, {"position_ids": torch.arange(width)[None] % 7}):
                model.train()(**moved(rows | given), chunked_loss=True).loss.backward()
            inputs = moved({"input_ids": ids[:, -width:], "attention_mask": mask[:, -width:], "pad_token_id": 0})
            model.eval().generate(**inputs, max_new_tokens=6)
            model.generate(**inputs, max_new_tokens=3, num_beams=2)
            model.generate(inputs["input_ids"][:1], max_new_tokens=3)

    with blocks():
        assert missing_on_mps(work) == set()


def test_the_server_calls_it_from_one_thread_and_with_its_operators(monkeypatch):
    model, threads, stock = tiny_model(num_sink_tokens=1).to(GPU).eval(), set(), pretend._device_of
    monkeypatch.setattr(pretend, "_device_of", lambda *x: threads.add(threading.current_thread()) or stock(*x))
    monkeypatch.setattr(Engine, "_run", pretend.pretending()(Engine._run))
    events = queue.SimpleQueue()

    def work():
        with Engine(model, 4, 2**20) as engine:
            for length in (3, 20, 40):
                prompt = random_ids(length)
                config = resolve(model, {"max_new_tokens": 9, "repetition_penalty": 1.2, "min_new_tokens": 2})
                sampler = Sampler(model, config, prompt, Penalties({3: 1.0}, 0.5, 0.5), None)
                engine.submit(Job(prompt, 1, None, object(), sampler, 9, (), 2, length == 20, events.put))
            for _ in range(3):
                for event in iter(lambda: events.get(timeout=60), "length"):
                    if isinstance(event, Exception):
                        raise event

    assert missing_on_mps(work) == set()
    assert [thread.name for thread in threads] == ["model"]
