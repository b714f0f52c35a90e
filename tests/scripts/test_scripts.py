"""Each script runs from end to end at a tiny size, and reports what it measured."""

import copy
import importlib
import json
import math
import re
import runpy
from collections import Counter
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    QUICK,
    SHAPE,
    as_options,
    embedding_model,
    enlarge,
    python,
    reranking_model,
    sentences,
    write,
    write_documents,
)
from safetensors.torch import load_file
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from xpos_hf import DEMO_MODEL, XPosForCausalLM
from xpos_hf.data import Corpus
from xpos_hf.evaluation import leading_tokens, retrieval_by_length
from xpos_hf.training import load_recipe

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def run(script, *words, **env):
    return python("-m", f"scripts.{script}", *words, cwd=ROOT, env={"COLUMNS": "250"} | env)


@pytest.fixture
def experiment(monkeypatch):
    """Imports a module of scripts/experiments by its name."""
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"scripts.experiments.{name}")


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("scripts.benchmarks.__main__")


def results_in(folder):
    return {file.stem: json.loads(file.read_text()) for file in folder.glob("*.json")}


def numbers_after(title, text):
    """Those in the first line that has the title."""
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", text.split(title)[1].splitlines()[0])]


@pytest.fixture
def books(tmp_path):
    (tmp_path / "books").mkdir()
    write_documents(tmp_path / "books/train.jsonl", sentences(30, words=150))
    write_documents(tmp_path / "books/validation.jsonl", sentences(3, words=2500, seed=1))
    return tmp_path / "books"


@pytest.fixture
def llama(tmp_path, tokenizer):
    config = LlamaConfig(**SHAPE | {"vocab_size": 300}, max_position_embeddings=128)
    enlarge(LlamaForCausalLM(config)).save_pretrained(tmp_path / "llama")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


def test_every_experiment_has_a_test():
    scripts = [file for file in ROOT.glob("scripts/experiments/*.py") if "__main__" in file.read_text()]
    assert scripts
    assert {f"test_{file.stem}" for file in scripts} <= globals().keys()


def test_a_race_reports_the_known_speed_and_memory(benchmarks, monkeypatch):
    clock = [0.0]

    def work(seconds, mib):
        clock[0] += seconds
        torch.ones(mib, 2**18)

    monkeypatch.setattr("scripts.measuring.now", lambda: clock[0])
    monkeypatch.setattr("scripts.benchmarks.limits.Limits.flops", lambda _: 10e9)
    monkeypatch.setattr("scripts.benchmarks.limits.Limits.bytes", lambda _: 10e9)
    bench = benchmarks.Bench(SHAPE, 8, torch.device("cpu"), None)
    assert list(bench.race("A", lambda: work(1, 2), lambda: work(4, 8), 3, [5e9, 8e9])) == [
        ("A: time", "1,000 ms (50% of 10 GFLOP/s)", "4,000 ms (20% of 10 GFLOP/s)", "4.00× speed (4.00 to 4.00)"),
        ("A: peak", "2 MiB", "8 MiB", "0.25× memory"),
    ]
    step = importlib.import_module("scripts.benchmarks.racing").Step
    peers = {"slow": step(lambda: 0.9, 5e8), "best": step(lambda: 0.2, 5e8)}
    [(title, ours, _, ratio)] = bench.decoding_race({"B": step(lambda: 0.1, 5e8)}, [peers], 8, 1)
    assert (title, ours, ratio) == ("B (best)", "80.0 tokens/s (50% of 10 GB/s)", "2.00× speed")


def test_every_section_of_the_benchmark_gives_ratios(benchmarks, tmp_path):
    output = run("benchmarks", "--tiny", "--plot", tmp_path / "plot.png").stdout
    tables = re.split("|".join(re.escape(section.__doc__) for section in benchmarks.SECTIONS.values()), output)[1:]
    assert len(tables) == len(benchmarks.SECTIONS)
    for table in tables:
        ratios = [float(ratio) for ratio in re.findall(r"(\S+)× (?:speed|time)", table)]
        assert ratios
        assert all(0 < ratio < math.inf for ratio in ratios)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@torch.no_grad()
def test_conversion(books, llama, tokenizer, tmp_path):
    run("experiments.conversion", "--data", books, "--output", tmp_path / "out", "--unit", 16, "--model", llama)
    results, original = results_in(tmp_path / "out"), LlamaForCausalLM.from_pretrained(llama)
    ids = leading_tokens(Corpus.open(books, split="validation"), tokenizer, 512).tokens
    losses = torch.nn.functional.cross_entropy(original(ids[:, :-1]).logits.mT, ids[:, 1:], reduction="none")
    assert results["far-original"]["loss"] == pytest.approx(losses[0].view(8, -1).mean(1).tolist(), rel=1e-4)
    assert results["near-original"]["perplexity"] == pytest.approx(float(losses[:, 31:63].mean().exp()), rel=1e-4)
    assert results["far-no-decay"]["loss"][:2] == pytest.approx(results["far-original"]["loss"][:2], rel=1e-4)
    changes = [max(results["skipping-no-decay"][f"{count} blocks"]["largest change"]) for count in (2, 3)]
    assert changes[0] > 1e-3 > changes[1]  # Two layers reach three blocks.
    ours, theirs = ([x["gain"] for x in results[f"recall-{name}"].values()] for name in ("no-decay", "original"))
    assert ours == pytest.approx(theirs, abs=1e-4)  # These distances all lie within two blocks.
    assert len(set(theirs)) == 3


@torch.no_grad()
def test_the_scripts_count_the_pass_keys_that_a_trained_model_finds(experiment, books, tmp_path):
    """The other tests' models have random weights and find no key, so they cannot tell a count from a constant 0."""
    write_documents(books / "validation.jsonl", sentences(2, words=12_500, seed=1))
    model, tokenizer = XPosForCausalLM.from_pretrained(DEMO_MODEL), AutoTokenizer.from_pretrained(DEMO_MODEL)
    args = SimpleNamespace(data=books, output=tmp_path / "out", model=DEMO_MODEL, block_size=16, trials=2)
    sample = leading_tokens(Corpus.open(books, split="validation"), tokenizer, 1536)

    def count(sample, **options):
        found = retrieval_by_length(model, tokenizer, sample, [1536], **options)[1536].pass_key_right
        right = sum(map(sum, found))
        assert right > 0
        return right

    lookback, rereading, decay = map(experiment, ["lookback", "rereading", "decay"])
    study, together = lookback.LookbackStudy(args), f"{count(sample)} of 8"
    assert together in lookback.table({"Demo": study.retrieve("together", lambda: model, sample, 1536, 2)})
    assert rereading.retrieve(study, "apart", model, sample.tokens, 1536)[0] == f"{count(sample, separately=True)} of 8"
    figures = decay.measure(args, Path(DEMO_MODEL))
    assert decay.against(figures, figures)[-1] == together
    study = experiment("recall_study").RecallStudy(Path(DEMO_MODEL), books)
    assert list(study.pass_keys(1536).values()) == [count(study.sample(1537, 2))]


@torch.no_grad()
def test_decay(books, llama, tokenizer, tmp_path):
    write_documents(books / "validation.jsonl", sentences(3, words=12_500, seed=1))
    options = ["--block-size", 32, "--untuned", 16, 2**30, "--tuned", 16, "--set", "training.max_steps=4"]
    output = run("experiments.decay", "--data", books, "--output", tmp_path / "out", "--model", llama, *options).stdout
    results = results_in(tmp_path / "out")
    assert len({str(result["loss"]) for name, result in results.items() if str(2**30) not in name}) == 4
    assert results[f"llama-{2**30}"]["recall"] == pytest.approx(results["llama-0"]["recall"], abs=1e-4)
    for title, suffix in (("Untuned", ""), ("Tuned", "-tuned")):
        ours, control = results[f"llama-16{suffix}"], results[f"llama-0{suffix}"]
        perplexities = [math.exp(fmean(result["loss"])) for result in (ours, control)]
        _, ratio, _, _, _, recall, _, _, keys = numbers_after(f"| {title}, scale base 16 ", output)
        assert ratio == pytest.approx(perplexities[0] / perplexities[1], abs=6e-4)
        assert (recall, keys) == (pytest.approx(sum(ours["recall"]) / sum(control["recall"]), abs=6e-4), 12)


def test_lookback(llama, tmp_path):
    config = LlamaConfig.from_pretrained(llama, max_position_embeddings=768)
    config.save_pretrained(llama)
    (tmp_path / "long").mkdir()
    for seed, split in enumerate(["train", "validation"]):
        write_documents(tmp_path / f"long/{split}.jsonl", sentences(3, words=12_500, seed=seed))
    options = ["--data", tmp_path / "long", "--model", llama, "--chat-model", llama, "--block-size", 48]
    output = run("experiments.lookback", *options, "--output", tmp_path / "out").stdout
    results, losses = results_in(tmp_path / "out"), set()
    for title, name in {"Blocks alone": "blocks-48", "Look-back": "lookback-48-4"}.items():
        texts = [results[f"{name}-3072-text{text}"] for text in range(2)]
        _, keys, passages, *_ = numbers_after(f"3,072: {title}", output)
        assert (keys, passages) == (8, pytest.approx(fmean(x for t in texts for x in t["passage_loss"][0]), abs=0.006))
        losses.add(passages)
    assert len(losses) == 2
    steps = results["decoding-48-4"]
    ours = steps.pop("ours")
    assert numbers_after("Decoding step", output)[-1] == pytest.approx(min(steps.values()) / ours, abs=0.006)
    assert (tmp_path / "out/retrieval.png").is_file()


def test_rereading(llama, tmp_path):
    (tmp_path / "long").mkdir()
    for seed, split in enumerate(["train", "validation"]):
        write_documents(tmp_path / f"long/{split}.jsonl", sentences(4, words=40_000, seed=seed))
    options = ["--data", tmp_path / "long", "--model", llama, "--block-size", 64, "--texts", 2]
    output = run("experiments.rereading", *options, "--output", tmp_path / "out").stdout
    results = results_in(tmp_path / "out")
    for title, name in {"The original, at 1,536": "original-1536", "Rereading, at 65,536": "rereading-65536"}.items():
        losses = [loss for text in range(2) for loss in results[f"{name}-text{text}"]["passage_loss"][0]]
        assert numbers_after(title, output)[1:3] == [8, pytest.approx(fmean(losses), abs=0.006)]
    means = [fmean(x for at in range(2) for x in results[f"text-train-{way}-{at}"]) for way in ("blocks", "rereading")]
    assert numbers_after("24 stretches", output)[:3] == pytest.approx([*means, means[1] - means[0]], abs=6e-4)
    assert means[0] != means[1]
    assert len({str(x["passage_loss"]) for name, x in results.items() if re.match("tune-.*text0$", name)}) > 1
    assert len(set(results["long-reply-0"].values())) == 2
    assert [figures[0] for figures in results["speed"].values()] == [128, 64, 65_536, 65_536]


@pytest.fixture
def zoo(llama, tmp_path):
    """The options for a book with two questions."""
    filler = "".join(f"{text}\n" for text in sentences(200, words=5))
    book = json.dumps({"title": "Zoo", "text": f"{filler[: len(filler) // 2]}\nMy zebra is Zed. {filler * 2}"})
    question = {"book": "Zoo", "evidence": "is Zed", "answers": [""], "plain": "zebra?", "reworded": "qq?"}
    question["casual"] = "qq zebra?"
    questions = [question, question | {"answers": ["never said"]}]
    write(tmp_path / "zoo", {"train.jsonl": book, "validation.jsonl": book})
    write(tmp_path, {"questions.json": json.dumps({"train": questions, "validation": questions})})
    embedding_model(tmp_path / "embedder", [["zebra", "qq"]])
    options = ["--data", tmp_path / "zoo", "--model", llama, "--block-size", 256, "--output", tmp_path / "out"]
    options += ["--questions", tmp_path / "questions.json", "--embeddings", tmp_path / "embedder"]
    return [*options, "--reranker", reranking_model(tmp_path / "reranker", "zebra")]


def test_search(zoo, tmp_path):
    output = run("experiments.search", *zoo, "questions", "formats", HF_HOME=str(tmp_path)).stdout
    assert numbers_after("| Words", output)[:10:2] == numbers_after("| Reranked", output)[:10:2] == [2, 2, 0, 2, 2]
    assert numbers_after("| Both", output)[:10:2] == [2] * 5
    for suffix in ("txt", "pdf", "docx", "epub"):
        assert numbers_after(f"| {suffix}", output) == [2] * 4


def test_questions(zoo, tmp_path):
    output = run("experiments.questions", *zoo, HF_HOME=str(tmp_path)).stdout
    assert numbers_after("No text", output)[::2] == [0, 0, 0, 1, 1, 1]
    assert numbers_after("| Rereading", output)[::2] == [2, 2, 0, 1, 1, 1]
    assert numbers_after("Recommended", output)[::2] == [2, 2, 2, 1, 1, 1]
    for place in ("After the book", "Before the book", "Before an instruction"):
        assert numbers_after(place, output)[::2] == [2, 2, 2, 1, 1, 1]


def test_a_reply_is_right_only_if_it_holds_an_answer(experiment):
    """In `test_questions`, whose model writes nonsense, one question accepts every reply and the other none."""
    is_right, question = experiment("questions").is_right, {"answers": ["zed", "12"]}
    replies = {"It is Zed's.": True, "12, I think": True, "Amazed": False, "120": False, "12,000": False, "": False}
    assert {reply: is_right(reply, question) for reply in replies} == replies


def test_truncation(experiment, llama, tmp_path, monkeypatch):
    write(tmp_path / "books", {"train.jsonl": json.dumps({"text": "\n".join(sentences(400, words=9))})})
    options = ["--data", tmp_path / "books", "--model", llama, "--block-size", 64, "--cases", 2]
    output = run("experiments.truncation", *options, "--output", tmp_path / "out", HF_HOME=str(tmp_path)).stdout
    results = results_in(tmp_path / "out")
    assert len(results) == 2 * (3 * 3 + 3 * 4)
    for kind in ("prose", "code", "log", "table", "classification", "last_paragraph"):
        last, ours = (
            fmean(results[f"truncation-llama-{kind}-{at}-{x}"]["loss"] for at in (1, 3)) for x in ("last", "generate")
        )
        assert ours != last
        row = numbers_after("| generate", output.split(f"## {kind}")[1])
        assert row[:2] == pytest.approx([ours, ours - last], abs=6e-4)
        assert row[-2:] == [0, 2]

    # Random weights get no answer exactly right, so a method that knows the answers is scored too.
    truncation = experiment("truncation")
    monkeypatch.setitem(truncation.METHODS, "oracle", lambda study, case, answer: 50 * torch.eye(300)[answer][None])
    monkeypatch.setattr(truncation, "books_of", lambda *_: [])
    args = SimpleNamespace(data="", model=llama, output=tmp_path / "out", block_size=64, cases=2, tune=False)
    args.methods = ["oracle"]
    loss, *_, right, cases = numbers_after("| oracle", truncation.compare("log", truncation.Study(args)))
    assert (loss, right, cases) == (0, 2, 2)


def test_ruler(llama, tokenizer, tmp_path, monkeypatch, capsys):
    """Both models generate, and their replies are then replaced by ones that are right to a known degree."""

    def reply(prompt, index, is_original):
        if needle := re.search(r"magic numbers for \S+ is: (\d+)", prompt):
            return needle[1] if is_original or index == 0 else "unknown"
        coded_words = re.findall(r"\b[a-z]{6}\b", prompt.split("coded words.")[1].split("Question:")[0])
        return " ".join(word for word, _ in Counter(coded_words).most_common(2 if is_original else 1))

    def answering(stock):
        def generate(model, input_ids, **options):
            assert stock(model, input_ids=input_ids, **options).shape[1] > input_ids.shape[1] > 2000
            is_original = model.config.model_type == "llama"
            assert is_original or model.config.reread_tokens
            replies = [reply(prompt, at, is_original) for at, prompt in enumerate(tokenizer.batch_decode(input_ids))]
            ids = [torch.tensor(tokenizer(text).input_ids) for text in replies]
            return torch.cat([input_ids, torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)], dim=1)

        return generate

    for kind in (LlamaForCausalLM, XPosForCausalLM):
        monkeypatch.setattr(kind, "generate", answering(kind.generate))
    (tmp_path / "tokenizers/punkt_tab").mkdir(parents=True)  # Or lm-eval downloads it, though no task here needs it.
    monkeypatch.setenv("NLTK_DATA", str(tmp_path))
    monkeypatch.setattr("nltk.data.path", [str(tmp_path)])
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    options = ["--model", llama, "--block-size", 64, "--samples", 2, "--lengths", 4096, "--output", tmp_path / "out"]
    monkeypatch.setattr("sys.argv", ["ruler", *map(str, options), "niah_single_1", "ruler_fwe"])
    monkeypatch.syspath_prepend(ROOT)
    runpy.run_module("scripts.experiments.ruler", run_name="__main__")

    names = [f"{task}-{model}-4096" for task in ("niah_single_1", "ruler_fwe") for model in ("original", "rereading")]
    assert results_in(tmp_path / "out") == pytest.approx(dict(zip(names, [1, 1 / 2, 2 / 3, 1 / 3], strict=True)))
    assert re.findall(r"\| (\d+)% \| (\d+)% \|", capsys.readouterr().out) == [("100", "50"), ("67", "33")]


def test_paper(books, tmp_path):
    options, out = [*as_options(QUICK | {"training.max_steps": 2}), "--copying-steps", 2], tmp_path / "out"
    options += ["--rates", 1e-6, 1e-2, "--trial-steps", 3, "--targets", 1024, "--trials", 4, "--seeds", 2]
    options += ["--kinds", "xpos-quarter", "rope", "alibi", "mixed"]
    run("experiments.paper", "--data", books, "--output", out, *options)
    summary, trials = (out / "summary.md").read_text(), results_in(out / "rates")
    _, rates, perplexity, resolution, recall, copying = summary.split("## ")
    assert numbers_after("xPos", rates) == pytest.approx([trials["xpos-1e-06"], trials["xpos-0.01"], 0.01], abs=0.006)
    assert load_recipe(out / "xpos-quarter-seed0/recipe.yaml").training["learning_rate"] == 0.01
    kinds = {"÷ 4, blockwise": ("xpos-quarter", 0), "RoPE, full": ("rope", 1), "ALiBi, full": ("alibi", 1)}
    for title, (kind, mask) in kinds.items():
        models = [results_in(out / f"{kind}-seed{seed}/by-length")["results"]["models"][mask] for seed in range(2)]
        config = models[0]["config"]
        assert (config["position_embedding_type"], config["blockwise"]) == (kind.partition("-")[0], not mask)
        assert config["xpos_scale_base"] == config["training_length"] / (8 if "quarter" in kind else 2)
        means = [fmean(x["perplexity"][length]["perplexity"] for x in models) for length in models[0]["perplexity"]]
        assert numbers_after(title, perplexity)[::2] == pytest.approx(means, abs=0.06)
        assert len(set(means)) > 1
        models = [results_in(out / f"{kind}-seed{seed}/resolution")["results"]["models"][mask] for seed in range(2)]
        means = [fmean(x["resolution"][length]["mean"] for x in models) for length in models[0]["resolution"]]
        assert numbers_after(title, resolution)[::2] == pytest.approx(means, abs=6e-5)
        assert len(set(means)) > 1
        blockwise, full = results_in(out)[f"{kind}-seed0"]
        assert blockwise != full
    runs = [results_in(out)[f"copying-xpos-seed{seed}"] for seed in range(2)]
    gains = [fmean(x["recall"]["0"][distance]["gain"] for x in runs) for distance in runs[0]["recall"]["0"]]
    row = numbers_after("| xPos |", copying)
    assert row[:2] == pytest.approx([x["loss"] for x in runs], abs=0.006)
    assert row[2::2] == pytest.approx(gains, abs=0.06)
    assert abs(gains[0]) > 1e-4 > abs(gains[-1])  # Blocks alone do not reach the longest distance.
    assert "| Mixed |" in recall
    assert {file.stem for file in out.glob("*.png")} == {"perplexity", "recall", "copying"}


def test_recipe(books, tmp_path):
    options = ["--steps", 4, "--seeds", 2, *as_options(QUICK)]
    output = run("experiments.recipe", "--data", books, "--output", tmp_path / "out", *options).stdout
    results, kinds = results_in(tmp_path / "out"), [("AdamW", 4), ("Muon", 4), ("Muon", 2)]
    means = [fmean(results[f"{x.lower()}-{n}-seed{seed}"]["perplexity"] for seed in range(2)) for x, n in kinds]
    assert len(set(means)) == 3
    for (name, steps), mean in zip(kinds, means, strict=True):
        printed, _, ratio, *_ = numbers_after(f"{name}, {steps} steps", output)
        assert (printed, ratio) == (pytest.approx(mean, abs=0.06), pytest.approx(mean / means[0], abs=0.006))


def test_exercises(experiment, books, tmp_path):
    options = ["--rows", 4, "--trials", 4, *as_options(QUICK)]
    output = run("experiments.exercises", "--data", books, "--output", tmp_path / "out", *options).stdout
    ours, control = (results_in(tmp_path / "out")[f"{kind}-seed0"]["perplexity"] for kind in ("with", "without"))
    assert ours != control
    assert numbers_after("| With, seed 0", output)[:3] == pytest.approx(list(ours.values()), abs=0.006)
    assert numbers_after("The ratio", output) == [pytest.approx(ours["All text"] / control["All text"], abs=6e-4)]

    # So short a run recalls next to nothing, so the script's measure is also taken of a trained model.
    exercises = experiment("exercises")
    figures = exercises.measure(SimpleNamespace(data=books, rows=8, trials=4), Path(DEMO_MODEL))
    assert all(recall["gain"] > 0.5 for recall in figures["recall"].values())
    assert (
        figures["perplexity"]["Repeated pairs"] < figures["perplexity"]["All text"] < figures["perplexity"]["The rest"]
    )
    repeats_a_pair = exercises.repeats_a_pair
    assert repeats_a_pair(torch.tensor([[1, 2, 3, 1, 2, 1, 3, 1]])).int().tolist() == [[0, 0, 0, 1, 0, 0, 1]]


def test_plain_trainer(books, tmp_path):
    options = ["--kinds", "collator", "no-norms", "--steps", 2, "--lengths", 64, 1024, 1100]
    output = run("experiments.plain_trainer", "--data", books, "--output", tmp_path / "out", *options).stdout
    results = results_in(tmp_path / "out")
    assert results.keys() == {"collator-1", "collator-2", "no-norms-1", "no-norms-2"}
    for name in ("Perplexity, 64", "Recall, 1,024"):
        assert len({figures[name] for figures in results.values()}) == len(results)
    table = output.split("A stock Trainer")[1]
    assert numbers_after("Perplexity, 64", table)[0] == pytest.approx(results["collator-1"]["Perplexity, 64"], 1e-3)


def test_by_length(books, tmp_path):
    run("experiments.by_length", "--data", books, "--output", tmp_path / "out", "--steps", 2, "--lengths", 512, 1024)
    results = results_in(tmp_path / "out")
    assert results.keys() == {"xpos-1", "xpos-2", "rope-1", "rope-2"}
    for name in ("Perplexity, 512", "Recall, 1,024"):
        assert len({figures[name] for figures in results.values()}) == len(results)
    config = XPosForCausalLM.from_pretrained(tmp_path / "out/rope-1").config
    assert (config.position_embedding_type, config.blockwise, config.global_layers) == ("rope", False, None)
    assert (tmp_path / "out/by_length.png").read_bytes().startswith(b"\x89PNG")


def test_demo_model(books, tmp_path):
    """The demo model stands in for a run, so that a measure which recalled nothing would fail."""
    XPosForCausalLM.from_pretrained(DEMO_MODEL).save_pretrained(tmp_path / "run")
    AutoTokenizer.from_pretrained(DEMO_MODEL).save_pretrained(tmp_path / "run")
    options = ["--data", books, "--output", tmp_path / "out", "--lengths", 1024, 2048, 9000]
    run("experiments.demo_model", tmp_path / "run", *options)
    stored, shipped = (load_file(Path(x, "model.safetensors")) for x in (tmp_path / "out/model", DEMO_MODEL))
    torch.testing.assert_close(stored, shipped, atol=0, rtol=0)
    figures = results_in(tmp_path / "out")["figures"]
    # These books have eleven words, so in a long text most of a passage's phrases also occur by chance.
    assert figures["Recall, 1,024"] > 0.5 > figures["Recall, 9,000"] > 0.1
    assert figures["Numbers right, of 96 in 9,000"] > 80
    assert 0 < figures["Repeated 4-grams in samples"] < 1


def test_global_layers(experiment, books, tokenizer, tmp_path):
    write_documents(books / "validation.jsonl", sentences(3, words=3300, seed=1))
    settings = {name: value for name, value in QUICK.items() if "layers" not in name}
    settings |= {"data.row_length": 64, "data.long_row_length": 128, "training.max_steps": 4}
    options = ["--runs", "global-1", "rope-2", "blocks-1", "--lengths", 256, 1536, 1600, *as_options(settings)]
    output = run("experiments.global_layers", "--data", books, "--output", tmp_path / "out", *options).stdout
    results = results_in(tmp_path / "out")
    assert results.keys() == {"global-1", "rope-2", "blocks-1", "look-back"}
    assert results["blocks-1"]["Recall, 1,536"] == 0 != results["global-1"]["Recall, 1,536"]
    assert len({results[name]["Perplexity, 256"] for name in ("global-1", "rope-2", "blocks-1")}) == 3
    assert numbers_after("Perplexity, 256", output)[0] == pytest.approx(results["global-1"]["Perplexity, 256"], 1e-3)

    ids = torch.tensor(tokenizer("the catqxj the cat catqxj" + " the" * 9 + " catqxj the").input_ids)
    found = experiment("far_recall").rare_words(tokenizer, ids, far=8)
    assert {kind: [tokenizer.decode(ids[x]) for x in words] for kind, words in found.items()} == {
        "new": [" catqxj"],
        "far": [" catqxj"],
    }
    assert found["far"][0].stop == len(ids) - 1
