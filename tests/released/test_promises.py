"""Programs written against a release keep working, and what users stored with it still opens."""

import json
import pickle
import shutil
from itertools import product
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from helpers import (
    WITHOUT_PACKAGE,
    assert_close,
    during_step,
    error,
    python,
    sentences,
    stop_at,
    weights_in,
    write_documents,
)
from interface import describe_interface
from model_paths import MODELS, results_of
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer
from write_global_fixtures import GLOBAL_MODELS, new_global_model
from write_global_fixtures import IDS as GLOBAL_IDS
from write_trainer_fixtures import IDS, new_model, trainer_for

from xpos_hf import XPosCache, XPosForCausalLM
from xpos_hf.chat import Conversation
from xpos_hf.errors import InputError
from xpos_hf.evaluation import evaluate
from xpos_hf.training import load_recipe, train

HERE = Path(__file__).parent


@pytest.fixture
def stored(tmp_path):
    """Written by commit ef58938."""
    shutil.unpack_archive(HERE / "format-1.tar.xz", tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def second_release(tmp_path):
    shutil.unpack_archive(HERE / "model-722e8d4.tar.xz", tmp_path / "second", filter="data")
    return tmp_path / "second"


@pytest.fixture(autouse=True)
def as_between_processes(monkeypatch):
    """What the first process finds out about a run must reach the others."""
    monkeypatch.setattr("xpos_hf.support.processes.broadcast", lambda value: (pickle.dumps(value), value)[1])


def test_the_public_interface_is_as_listed():
    """A line may be added to interface.txt on purpose. None may go."""
    listed, actual = set((HERE / "interface.txt").read_text().splitlines()), set(describe_interface())
    assert sorted(listed - actual) == []
    assert sorted(actual - listed) == []


@pytest.mark.parametrize("name", ["sinks", "retention", "full"])
@pytest.mark.filterwarnings("error")
def test_a_released_checkpoint_gives_its_logits_and_tokens(stored, name):
    model, report = AutoModelForCausalLM.from_pretrained(stored / name, output_loading_info=True)
    expected = load_file(stored / f"{name}.safetensors")
    assert type(model).__module__ == "xpos_hf.model.modeling_xpos"
    assert not any(report.values())
    assert_close(model(expected["ids"]).logits, expected["logits"], 1e-5)
    assert torch.equal(model.generate(expected["ids"], max_new_tokens=12), expected["generated"])


@pytest.mark.parametrize("name", MODELS)
def test_every_path_gives_the_second_releases_logits_and_gradients(second_release, name):
    expected = load_file(second_release / "results.safetensors")
    results = results_of(name)
    assert results.keys() == {key for key in expected if key.startswith(f"{name}: ")}
    results.pop("fewer blocks: batched", None)  # That release ignored `prompt_blocks` there, unlike its generate().
    for key, actual in results.items():
        assert error(actual, expected[key]) < 2e-5, key


@torch.no_grad()
def test_the_second_releases_checkpoint_goes_on(second_release):
    expected = load_file(second_release / "sinks.safetensors")
    model = AutoModelForCausalLM.from_pretrained(second_release / "sinks")
    assert_close(model(expected["ids"]).logits, expected["logits"], 1e-5)
    assert torch.equal(model.generate(expected["ids"], max_new_tokens=12), expected["generated"])


OLD_BESIDE_NEW = """
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

expected, models = load_file("sinks.safetensors"), []
for folder in sys.argv[1:]:
    models.append(AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True))
    for model in models:
        assert type(model).__module__.startswith("transformers_modules")
        torch.testing.assert_close(model(expected["ids"]).logits, expected["logits"], atol=1e-4, rtol=0)
        assert torch.equal(model.generate(expected["ids"], max_new_tokens=12), expected["generated"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("order", [("sinks", "new"), ("new", "sinks")])
@pytest.mark.parametrize("release", ["stored", "second_release"])
def test_a_released_checkpoint_runs_on_its_own_code_beside_a_new_one(request, release, order):
    stored = request.getfixturevalue(release)
    AutoModelForCausalLM.from_pretrained(stored / "sinks").save_pretrained(stored / "new")
    python("-c", WITHOUT_PACKAGE + OLD_BESIDE_NEW, *order, cwd=stored, env={"HF_HOME": str(stored / "home")})


@pytest.mark.parametrize("given_as", ["the same command", "its recipe.yaml"])
def test_a_half_finished_run_resumes_to_the_released_weights(stored, monkeypatch, given_as):
    recipe = load_recipe(stored / "run/recipe.yaml")
    if given_as == "the same command":
        recipe = load_recipe("tiny", json.loads((stored / "settings.json").read_text()))
    steps, step = [], Trainer.training_step
    monkeypatch.setattr(Trainer, "training_step", lambda *args: steps.append(1) or step(*args))
    train(recipe, stored / "corpus.jsonl", stored / "run")
    assert len(steps) == 10
    assert_close(weights_in(stored / "run"), load_file(stored / "unbroken.safetensors")["weights"])


RUNS = [(1, "small"), (2, "mixture"), (3, "stream"), (3, "mixture"), ("3-data", "guessed")]
RUNS += [("3-blocks", "short-rows"), ("3-blocks", "longer"), (4, "short-rows"), (5, "short-rows")]
RUNS += [("5-global", "without-exercises"), (6, "global")]
READ_DIFFERENTLY = [(1, "stream"), (2, "stream"), *product(["3-data"], ["held-out", "long-chats", "padded"])]
READ_DIFFERENTLY += [("5-global", "with-exercises")]


def unpack_run(number, name):
    """Returns the recipe and the source."""
    shutil.unpack_archive(HERE / f"runs-format-{number}.tar.xz", filter="data")
    for code in Path().glob("base/*.py"):  # The archive has blanks in their place, which would count as an edit.
        code.unlink()
    shipped, source, settings = json.loads(Path(f"{name}.json").read_text())
    return load_recipe(shipped, settings), source


@pytest.mark.parametrize(("number", "name"), READ_DIFFERENTLY)
def test_a_run_whose_data_is_now_read_differently_keeps_its_state_and_says_so(
    tmp_path, monkeypatch, caplog, number, name
):
    monkeypatch.chdir(tmp_path)
    recipe, source = unpack_run(number, name)
    weights = load_file(f"{name}/checkpoint-3/model.safetensors")
    optimizer = torch.load(f"{name}/checkpoint-3/optimizer.pt")["state"]
    steps, stock = [], Trainer.training_step

    def training_step(trainer, *args):
        if not steps:
            torch.testing.assert_close({key: trainer.model.state_dict()[key] for key in weights}, weights)
            torch.testing.assert_close(trainer.optimizer.state_dict()["state"], optimizer)
        steps.append(trainer.state.global_step + 1)
        return stock(trainer, *args)

    shutil.copytree(name, "stopped again")
    with mock.patch.object(Trainer, "training_step", training_step):
        train(recipe, source, name)
    assert sorted(set(steps)) == [4, 5, 6, 7, 8]
    assert ("today's recall exercises" if name == "with-exercises" else "its data by today's rules") in caplog.text
    stop_at(5, recipe, source, "stopped again")
    train(recipe, source, "stopped again")
    assert_close(weights_in(Path("stopped again")), weights_in(Path(name)))


@pytest.mark.parametrize(("number", "name"), RUNS)
def test_the_same_command_resumes_with_the_runs_own_settings_and_order(tmp_path, monkeypatch, number, name):
    """Twice, since the first time writes the record anew."""
    monkeypatch.chdir(tmp_path)
    recipe, source = unpack_run(number, name)
    stop_at(4, recipe, source, name)
    taken = during_step(monkeypatch, None, None)
    train(recipe, source, name)
    assert taken[0] == 5
    assert_close(weights_in(Path(name)), load_file(f"{name}.safetensors")["weights"])


def test_an_earlier_runs_settings_are_not_lent_to_another_run(stored):
    settings = json.loads((stored / "settings.json").read_text())
    with pytest.raises(InputError, match=r"differs in training\.seed\."):
        train(load_recipe("tiny", settings | {"training.seed": 1}), stored / "corpus.jsonl", stored / "run")
    train(
        load_recipe("tiny", settings),
        write_documents(stored / "new.jsonl", sentences(20)),
        stored / "run",
        overwrite=True,
    )
    assert load_recipe(stored / "run/recipe.yaml") == load_recipe("tiny", settings)


def test_a_saved_conversation_and_cache_go_on(tmp_path, caplog):
    shutil.unpack_archive(HERE / "chat-format-1.tar.xz", tmp_path, filter="data")
    expected, model = json.loads((tmp_path / "expected.json").read_text()), XPosForCausalLM.from_pretrained(tmp_path)
    chat = Conversation.load(tmp_path / "chat", model, AutoTokenizer.from_pretrained(tmp_path))
    chat.send("the dog")
    assert chat.messages == expected["messages"]
    assert "afresh" not in caplog.text
    logits = model(torch.tensor([[5]]), cache=XPosCache.load(tmp_path / "cache", model.config)).logits[0, 0]
    assert_close(logits, torch.tensor(expected["logits"]))

    other = XPosForCausalLM(model.config)
    with pytest.raises(ValueError, match="other weights"):
        other(torch.tensor([[5]]), cache=XPosCache.load(tmp_path / "cache", model.config))
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], layers_to_transform=[0]))
    Conversation.load(tmp_path / "chat", adapted, AutoTokenizer.from_pretrained(tmp_path))
    assert "afresh" in caplog.text


def test_the_third_releases_conversation_goes_on_with_its_documents_and_vectors(tmp_path, monkeypatch):
    shutil.unpack_archive(HERE / "chat-e244f7f.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sentence_transformers.SentenceTransformer.encode_document", None)
    expected = json.loads(Path("expected.json").read_text())
    chat = Conversation.load("chat", XPosForCausalLM.from_pretrained("model"), AutoTokenizer.from_pretrained("model"))
    assert (chat.messages, chat.documents) == (expected["messages"], ["book"])
    assert [passage.text for passage in chat.passages] == expected["passages"]
    chat.save("again")
    assert load_file("again")["embeddings"].shape == load_file("chat")["embeddings"].shape
    chat.send("999", replace=True)
    assert "quince" in chat.passages[0].text


def test_an_earlier_runs_training_text_is_not_scored(stored):
    train(load_recipe(stored / "run/recipe.yaml"), stored / "corpus.jsonl", stored / "run")
    record = json.loads((stored / "run/_run.json").read_text())
    assert record.pop("trained_on")
    (stored / "run/_run.json").write_text(json.dumps(record))
    results = evaluate(stored / "run", stored / "corpus.jsonl", stored / "out", lengths=[8], measures=["perplexity"])
    assert results["settings"]["split"] == "validation"


@pytest.mark.parametrize(
    ("number", "release"), [*product([1], ["ef58938", "722e8d4", "e244f7f", "15bf852"]), (2, "first")]
)
def test_what_a_trainer_script_stored_loads_and_resumes_as_it_did(tmp_path, number, release):
    shutil.unpack_archive(HERE / f"trainer-format-{number}.tar.xz", tmp_path, filter="data")
    folder = tmp_path / release
    expected = load_file(folder / "logits.safetensors")
    for name in ("run", "run/checkpoint-2"):
        model, report = AutoModelForCausalLM.from_pretrained(folder / name, output_loading_info=True)
        assert not any(report.values())
        model.save_pretrained(tmp_path / "again")
        for each in (model, AutoModelForCausalLM.from_pretrained(tmp_path / "again")):
            assert_close(each(IDS).logits, expected[name], 1e-5)
    for name in ("run", "config"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / name))
        model.load_state_dict(torch.load(folder / "weights.pt"))
        assert_close(model.eval()(IDS).logits, expected[f"weights in {name}"], 1e-5)
    for model in (new_model(), AutoModelForCausalLM.from_pretrained(folder / "run/checkpoint-2")):
        trainer_for(model, tmp_path / "resumed").train(str(folder / "run/checkpoint-2"))
        assert_close(model.eval()(IDS).logits, expected["run"], 1e-5)


@pytest.mark.parametrize("number", [1, 2, 3])
@pytest.mark.parametrize("name", GLOBAL_MODELS)
@torch.no_grad()
def test_a_stored_global_layer_and_its_cache_compute_what_they_did(tmp_path, number, name):
    shutil.unpack_archive(HERE / f"global-format-{number}.tar.xz", tmp_path, filter="data")
    expected = load_file(tmp_path / name / "logits")["logits"]
    XPosForCausalLM.from_pretrained(tmp_path / name).save_pretrained(tmp_path / "again")
    for folder in (name, "again"):
        model, report = XPosForCausalLM.from_pretrained(tmp_path / folder, output_loading_info=True)
        assert not any(report.values())
        assert_close(model(GLOBAL_IDS).logits, expected, 1e-5)
        cache = XPosCache.load(tmp_path / name / "cache", model.config)
        assert_close(model(GLOBAL_IDS[:, 30:31], cache=cache).logits, expected[:, 30:31], 1e-5)


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize("name", GLOBAL_MODELS)
def test_a_new_model_refuses_an_earlier_global_layers_weights_and_the_remedy_works(tmp_path, number, name):
    shutil.unpack_archive(HERE / f"global-format-{number}.tar.xz", tmp_path, filter="data")
    weights, model = load_file(tmp_path / name / "model.safetensors"), new_global_model(name)
    for load in (
        lambda: model.load_state_dict(weights),
        lambda: model.load_state_dict(weights, strict=False),
        lambda: XPosForCausalLM.from_pretrained(tmp_path / name, config=model.config),
        lambda: XPosForCausalLM.from_pretrained(tmp_path / name, global_key_shift=True),
        lambda: XPosForCausalLM.from_pretrained(None, config=model.config, state_dict=weights),
    ):
        with pytest.raises(ValueError, match="set global_key_shift=False and global_head_dim=4 "):
            load()
    model = new_global_model(name, global_key_shift=False, global_head_dim=4)
    model.load_state_dict(weights)
    assert_close(model(GLOBAL_IDS).logits, load_file(tmp_path / name / "logits")["logits"], 1e-5)
