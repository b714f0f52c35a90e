import io
import json
import re
import shutil

import pytest
from helpers import QUICK, SHAPE, as_options, python, sentences, tiny_model, write_documents
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from xpos_hf.chat.files import MAX_TEXT_BYTES
from xpos_hf.support.terminal import printable


def test_train_logs_its_progress(command, tmp_path):
    (tmp_path / "text.txt").write_bytes("\n==\n".join(sentences(40)).encode("cp1252"))
    reading = ["--data", tmp_path / "text.txt", "--encoding", "cp1252", "--separator", r"\n==\n"]
    code, _, errors = command("train", "tiny", *reading, "--output", tmp_path / "run", *as_options(QUICK))
    assert code == 0
    for words in ("39 document(s)", "step 20/20  loss", "tokens/s", "left", "validation perplexity"):
        assert words in errors


def test_generate_streams_what_the_model_generates(command, trained, tmp_path, monkeypatch):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(trained), AutoTokenizer.from_pretrained(trained)
    prompt = "\n".join(sentences(400)).rstrip(".")  # The model would end the document there.
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=9)[0, ids.shape[1] :]) + "\n"
    saved = ("\ufeff" + prompt.replace("\n", "\r\n")).encode()
    (tmp_path / "prompt.txt").write_bytes(saved)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(saved)))
    for given in (["--prompt", prompt], ["--prompt-file", tmp_path / "prompt.txt"], ["--prompt-file", "-"]):
        code, output, errors = command("generate", trained, *given, "--max-new-tokens", 9)
        assert (code, output) == (0, expected)
        assert f"of its {ids.shape[1]:,} tokens, at most the last 48 can count" in errors


def test_generate_reads_fewer_blocks_on_request(command, trained):
    arguments = [
        "generate",
        trained,
        "--prompt",
        sentences(1, words=99)[0],
        "--max-new-tokens",
        1,
        "--prompt-blocks",
        2,
    ]
    assert "at most the last 32 can count" in command(*arguments)[2]
    assert "prompt_blocks must be None with look-back" in command(*arguments, "--lookback", 4)[2]


def test_generate_warns_of_forgetting_and_looks_back_on_request(command, tokenizer, tmp_path):
    tiny_model(vocab_size=300, training_length=32).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    prompt = sentences(1, words=33)[0]
    ids, options = tokenizer(prompt, return_tensors="pt").input_ids, ["--prompt", prompt, "--max-new-tokens", 20]
    assert 32 < ids.shape[1] <= 48
    _, without, errors = command("generate", tmp_path, *options)
    assert "recalls little before the last 32. With --reread 8 " in errors
    new = AutoModelForCausalLM.from_pretrained(tmp_path, lookback_keys=4).generate(ids, max_new_tokens=20)[0, -20:]
    expected = tokenizer.decode(new, skip_special_tokens=True) + "\n"
    assert command("generate", tmp_path, *options, "--lookback", 4) == (0, expected, "")
    assert without != expected


def test_eval_measures_retrieval_with_and_without_lookback(command, trained, tokenizer, tmp_path):
    LlamaForCausalLM(LlamaConfig(**SHAPE | {"vocab_size": 300})).save_pretrained(tmp_path / "llama")
    tokenizer.save_pretrained(tmp_path / "llama")
    options = ["--data", write_documents(tmp_path / "test.jsonl", sentences(2, words=1700)), "-o", tmp_path / "out"]
    options += ["--lengths", "64,1600", "--distances", 200, "--measures", "retrieval,recall", "--lookback", "0,4"]
    code, output, errors = command("eval", trained, tmp_path / "llama", *options)
    assert code == 0
    assert "Left out: 64." in errors
    blocks, lookback, llama = json.loads((tmp_path / "out/results.json").read_text())["models"]
    assert (blocks["label"], lookback["label"], lookback["reach"]) == ("quick, look-back 0", "quick, look-back 4", None)
    assert blocks["recall"]["200"]["gain"] == 0 != lookback["recall"]["200"]["gain"]
    assert "{passages:.2f} ± {passages_error:.2f}".format(**llama["retrieval"]["1600"]) in output
    assert {"retrieval", "pass_keys", "passages"} <= {file.stem for file in (tmp_path / "out").glob("*.png")}


def test_a_seed_repeats_a_sample(command, trained):
    options = ["--prompt", "the", "--temperature", 1.5, "--top-p", 0.9, "--max-new-tokens", 20]
    first, again, other = (command("generate", trained, *options, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other
    assert first[2] == ""


def test_eval_compares_masks_and_other_architectures(command, trained, corpus, tokenizer, tmp_path):
    ours, gpt = shutil.copytree(trained, tmp_path / "[red]_ours $x^$"), tmp_path / "gpt"
    GPT2LMHeadModel(GPT2Config(vocab_size=300, n_positions=100, n_embd=8, n_layer=1, n_head=1)).save_pretrained(gpt)
    tokenizer.save_pretrained(gpt)
    options = ["--data", corpus, "--lengths", "32, 128", "--max-documents", 3, "--split", "train"]
    code, output, _ = command("eval", ours, gpt, *options, "--mask", "blockwise,full,8", "--output", tmp_path / "out")
    assert code == 0

    results = json.loads((tmp_path / "out/results.json").read_text())
    blockwise, full, narrow, other = (entry["perplexity"] for entry in results["models"])
    assert blockwise["32"]["loss"] == pytest.approx(full["32"]["loss"], rel=1e-6)
    assert len({blockwise["128"]["loss"], full["128"]["loss"], narrow["128"]["loss"]}) == 3
    assert list(other) == ["32"]
    assert results["models"][3]["recall"]
    assert "[red]_ours $x^$, blocks of 8" in output
    assert f"{full['128']['perplexity']:.2f}" in output
    assert results["versions"].keys() == {"xpos-hf", "torch", "transformers"}
    plots = {"perplexity", "resolution", "recall", "loss_by_position", "loss_in_block", "design_curve"}
    assert {file.stem for file in (tmp_path / "out").glob("*.png")} == plots

    command("eval", ours, *options, "--measures", "perplexity,documents", "--update-card", "-o", tmp_path / "again")
    assert f"| {blockwise['128']['perplexity']:.2f} ±" in (ours / "README.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate {model} --prompt=", "prompt is empty"),
        ("generate {model}", "one of --prompt and --prompt-file"),
        ("generate {model} --prompt-file {new}", "No such file"),
        ("generate {model} --prompt-file {empty}", "Is a directory"),
        ("generate {model} --prompt-file {model}/loss.png", "--encoding"),
        ("generate {model} --prompt-file {huge}", "limit of 20 MB"),
        ("generate {empty} --prompt a", "holds no model"),
        ("generate {new} --prompt a", "There is no folder"),
        ("generate {empty}x --prompt a", "Did you mean"),
        ("generate {model} --prompt a --device tpu", "This machine has: cpu"),
        ("generate {model} --prompt a --dtype int4", "float32, bfloat16, float16"),
        ("train tiny --data {empty}x -o {new}", "Did you mean"),
        ("train tiny --data {data} -o {new} --set data.validation_split=x", "Choose with data.validation_split"),
        ("train tinny --data {data} -o {new}", "shipped recipes are"),
        ("train tiny --data {new} -o {new}", "no file or folder"),
        ("train tiny --data {data} -o {new} --set model.hiden_size=3", "model.hidden_size?"),
        ("train tiny --data {data} -o {new} --set model.head_dim=3", "head_dim must be even"),
        ("train tiny --data {data} -o {new} --set training.optim=best", "best"),
        ("train tiny --data {data} -o {new} --set max_steps", "KEY=VALUE"),
        ("train tiny --data {data} -o {data}", "is a file"),
        ("train tune --data {data} -o {new}", "--from"),
        ("train tune --data {data} -o {new} --from {model} --set model.num_hidden_layers=1", "would not fit"),
        ("eval {model} --data {data} -o {new} --lengths 32 --targets 16", "at least 32 targets"),
        ("eval {model} --data {data} -o {new} --lengths 9999", "would work"),
        ("eval {model} --data {data} -o {new} --lengths 1,024", "whole numbers"),
        ("eval {model} --data {data} -o {new} --mask wide", "A mask is"),
        ("eval {model} --data {data} -o {model}", "not empty"),
        ("eval {model} --data {data} -o {new} --lengths 64 --measures retrieval", "at least 1536"),
        ("convert {model} -o {new}", "xpos model"),
        ("demo -o {model}", "finished run"),
    ],
)
def test_bad_input_gets_one_line(command, trained, corpus, tmp_path, arguments, message):
    paths = {"model": trained, "data": corpus, **{name: tmp_path / name for name in ("new", "empty", "huge")}}
    paths["empty"].mkdir()
    with paths["huge"].open("wb") as file:
        file.truncate(MAX_TEXT_BYTES + 1)
    code, output, errors = command(*(word.format(**paths) for word in arguments.split()))
    errors = re.sub("(Holding out .*|.* held out is scored.)\n", "", errors)
    assert (code, output, errors.count("\n")) == (1, "", 1)
    assert message in errors
    assert not paths["new"].exists()


def test_control_codes_are_spelled_out():
    assert printable("a\x1b[2J\tb\n") == "a\\x1b[2J\tb\n"


ANSWER_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
from importlib.metadata import entry_points
entry_points(group="console_scripts")["xpos-hf"].load()()
"""


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("-h", 0, "generate"),
        ("train --help", 0, "--overwrite"),
        ("--version", 0, "xpos-hf 0."),
        ("eval --dta", 2, "--data"),
        ("demo", 1, "Error: import of"),
    ],
)
def test_help_and_mistyped_options_import_nothing_heavy(arguments, code, words):
    result = python("-c", ANSWER_WITHOUT_TORCH, *arguments.split(), check=False, env={"TERM": "dumb"})
    assert result.returncode == code
    assert words in result.stdout + result.stderr
    assert "Traceback" not in result.stderr


def test_device_and_dtype_reach_the_model(command, trained, corpus, tmp_path):
    options = ["--data", corpus, "--device", "CPU", "--dtype", "bf16"]
    command("eval", trained, *options, "--lengths", 32, "--measures", "perplexity", "-o", tmp_path / "report")
    [entry] = json.loads((tmp_path / "report/results.json").read_text())["models"]
    assert (entry["device"], entry["dtype"]) == ("cpu", "bfloat16")
    command("train", "tiny", *options, *as_options(QUICK | {"training.max_steps": 1}), "-o", tmp_path / "run")
    assert "use_cpu: true\n  bf16: true" in (tmp_path / "run/recipe.yaml").read_text()


def test_convert_warns_of_no_sinks(command, tmp_path):
    LlamaForCausalLM(LlamaConfig(**SHAPE)).save_pretrained(tmp_path / "llama")
    assert "Without sinks" in command("convert", tmp_path / "llama", "-o", tmp_path / "out", "--sinks", 0)[2]
    code, _, errors = command("convert", tmp_path / "llama", "-o", tmp_path / "out", "--overwrite")
    assert (code, "Without sinks" in errors) == (0, False)


@pytest.mark.slow
def test_a_mistyped_folder_is_not_blamed_on_the_network(trained):
    result = python("-m", "xpos_hf", "generate", "quik", "--prompt", "a", cwd=trained.parent, check=False)
    assert result.stderr.startswith("Error: There is no folder quik")
    assert result.stderr.endswith("Did you mean quick?\n")
