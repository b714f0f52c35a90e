"""The step as machine code, and its files in the user's cache folder."""

import logging
import os
import signal
import time
from pathlib import Path

import pytest
import reference
import torch
from helpers import assert_close, random_ids, tiny_model
from stepping import in_parts, spied_steps

from xpos_hf.cpu import linear, mixed, optimize
from xpos_hf.cpu.step import library
from xpos_hf.cpu.step.library import Library, cache_folder, file_of
from xpos_hf.cpu.step.unchanged import ModelParts

fcntl = pytest.importorskip("fcntl")
needs_a_compiler = pytest.mark.skipif(library._compiler() is None, reason="It needs a C++ compiler.")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "xpos_hf")


@pytest.fixture
def head(monkeypatch):
    """The one graph that is the quickest to compile."""
    monkeypatch.setattr(library, "SIZES", (1,))
    monkeypatch.setattr(library, "_SECONDS_BETWEEN_LOOKS", 0)
    return ModelParts(tiny_model()).shapes[-1:]


def assert_is_right_and_eager(model):
    ids = random_ids(1, 12)
    with spied_steps() as steps:
        assert_close(in_parts(optimize(model, compile=True), ids, [10, 1, 1])[0], reference.logits(model, ids[0]))
    assert not steps.called


@pytest.mark.slow
@needs_a_compiler
def test_each_size_matches_the_reference_from_16_bit_weights(monkeypatch):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(mixed, "has_fp16_kernel", lambda: True)
    fields = {"num_sink_tokens": 2, "attention_bias": True, "mlp_bias": True, "qk_norm": True, "global_layers": [1]}
    model = tiny_model(head_dim=24, intermediate_size=50, **fields).bfloat16()
    ids = torch.cat([random_ids(2, 110), random_ids(2, 110)[:, :30]], dim=1)
    expected = torch.stack([reference.logits(model, row) for row in ids])
    model = optimize(model, mixed_precision=True, compile=True)
    with spied_steps() as steps:
        assert_close(in_parts(model, ids, [50, 1, 2, 3, 4, 8, 5, 1, 65, 1]), expected)
        assert steps.call_count == 8
        assert_close(in_parts(model, ids[:1], [60] + [1] * 80), expected[:1])
        assert 8 + 50 < steps.call_count < 8 + 70  # The last 30 tokens are drafted.


@pytest.mark.slow
@needs_a_compiler
def test_a_killed_compiler_two_at_once_a_damaged_file_and_a_checkpoints_folder(head, tmp_path, monkeypatch, caplog):
    for name in ("xpos_hf.py", "filelock.py", "sitecustomize.py"):
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.chdir(tmp_path)
    file = file_of(head[0], 1, torch.get_num_threads())

    killed = Library(head, waits=False)
    assert "Compiling" in caplog.text
    assert killed._process is None  # Not before the first step.
    assert killed.size_for(1) is None
    while not list(cache_folder().glob("*.scratch/*")):
        assert killed._process.poll() is None
        time.sleep(0.1)
    os.killpg(killed._process.pid, signal.SIGKILL)
    killed._process.wait()
    assert killed.size_for(1) is None
    with killed._log.open() as log:
        fcntl.flock(log, fcntl.LOCK_EX)  # Until its children are gone too.

    first, second = Library(head, waits=False), Library(head, waits=False)
    assert (first.size_for(1), second.size_for(1), second._process) == (None, None, None)
    assert os.getpriority(os.PRIO_PROCESS, first._process.pid) == 19
    assert first._process.wait() == 0
    assert (first.size_for(1), second.size_for(1)) == (1, 1)
    assert {x.suffix for x in cache_folder().iterdir()} == {".pt2", ".log"}
    assert not (tmp_path / "ran").exists()

    caplog.clear()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert Library(head, waits=True).size_for(1) == 1
    assert not caplog.messages

    whole = file.read_bytes()
    middle = len(whole) // 2
    for damaged in (
        b"",
        whole[:middle],
        whole[:middle] + bytes(x ^ 1 for x in whole[middle:][:9]) + whole[middle + 9 :],
    ):
        file.write_bytes(damaged)
        assert Library(head, waits=True).size_for(1) is None
        assert not file.exists()


@pytest.mark.slow
def test_a_compiler_that_fails_is_named_and_a_command_does_not_run_it_again(head, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "false")
    assert Library(head, waits=True).size_for(1) is None
    log = Path(caplog.messages[-1].rpartition("See ")[2].removesuffix("."))
    assert "Error" in log.read_text()
    again = Library(head, waits=False)
    assert (again.size_for(1), again._process) == (None, None)


def test_without_a_compiler_it_is_eager_and_a_command_says_so_once(head, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    for _ in range(2):
        assert Library(head, waits=False).size_for(1) is None
    assert ["C++ compiler" in message for message in caplog.messages] == [True]
    assert_is_right_and_eager(tiny_model())


def test_a_folder_that_cannot_be_written_is_named(tmp_path, caplog):
    (tmp_path / "cache").write_text("A file stands in the way, which stops root too.")
    assert_is_right_and_eager(tiny_model())
    assert ["XDG_CACHE_HOME" in message for message in caplog.messages] == [True]


def test_a_relative_cache_folder_does_not_count(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", ".")
    assert cache_folder().is_relative_to(Path.home())


def test_a_file_is_named_after_all_that_it_depends_on(monkeypatch, request):
    request.addfinalizer(library._environment.cache_clear)
    layer, same, _ = ModelParts(tiny_model()).shapes
    assert file_of(layer, 1, 2) == file_of(same, 1, 2) == file_of(ModelParts(tiny_model(seed=1)).shapes[0], 1, 2)
    files = [file_of(layer, 1, 2), file_of(layer, 4, 2), file_of(layer, 1, 3)]
    files += [
        file_of(ModelParts(tiny_model(**x)).shapes[0], 1, 2) for x in ({"rms_norm_eps": 0.1}, {"hidden_act": "relu"})
    ]
    changes = (torch, "__version__", "9"), (torch.cpu, "get_capabilities", dict), (Path, "read_bytes", lambda _: b"")
    for change in changes:
        monkeypatch.setattr(*change)
        library._environment.cache_clear()
        files.append(file_of(layer, 1, 2))
    assert len(set(files)) == len(files)
