"""The commands in docs/ have the effects that they promise, on small stand-ins for the models and texts that they name.

Each kind of command has a function in `CHECKS`, which sets up its inputs, runs it and examines the result. A check
takes each option that it examines from the command. An option that is left over fails the test, and so does a kind of
command without a check. The README's commands have a test of their own.
"""

import io
import json
import math
import re
import shlex
import shutil
from itertools import product
from pathlib import Path
from statistics import fmean

import datasets
import pytest
import torch
import yaml
from helpers import (
    CHAT_TEMPLATE,
    QUICK,
    SHAPE,
    TORCHRUN,
    as_options,
    book_formats,
    chat_pair,
    embedding_model,
    enlarge,
    error,
    python,
    random_ids,
    reranking_model,
    sentences,
    write,
    write_documents,
)
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    set_seed,
)

from xpos_hf.chat import Conversation
from xpos_hf.convert import convert
from xpos_hf.evaluation import recall_by_distance, retrieval_by_length
from xpos_hf.evaluation.perplexity import Sample
from xpos_hf.evaluation.resolution import measure_resolution
from xpos_hf.training import load_recipe, prepare, train
from xpos_hf.training.checkpoints.keeping import last_whole_checkpoint, step_of

ROOT = Path(__file__).parents[2]

# Other programs' own commands; the scripts and the server, which have their own tests; and the demo, which CI runs.
RUN_ELSEWHERE = (
    "pip install",
    "pytest",
    "XPOS_TEST",
    ".ci/vllm",
    "hf auth",
    "lm_eval",
    "python -m scripts",
    "xpos-hf serve",
    "curl",
    "xpos-hf demo",
)
LAUNCHERS = {"torchrun --nproc-per-node 8": TORCHRUN, "accelerate launch": ["-m", "accelerate.commands.launch"]}
PIPE = "cat book.txt | "

# Settings that are added to `train` and `prepare`, unless the page sets the same key.
SMALL_MODEL = QUICK | {"model.num_attention_heads": 4}
BRIEF = {"training.max_steps": 2, "data.row_length": 64, "data.validation_tokens": 256}

SMOL = "HuggingFaceTB/SmolLM2-135M"
SMOL_CONTEXT = 4096  # In tokens. A conversion's default block size, 2,048, is then not the 1,024 that pages ask for.
TEXTS = {
    folder: sentences(3, words=17_000, seed=seed)
    for seed, folder in enumerate(["my-texts", "held-out-texts", "more-texts"])
}
BOOK = TEXTS["my-texts"][0][:20_000]  # More than two default blocks.


def documented_commands():
    for page in sorted(ROOT.glob("docs/**/*.md")):
        text = page.read_text(encoding="utf-8")
        lines = "".join(re.findall(r"```bash\n(.*?)```", text, re.DOTALL)).replace("\\\n", "").splitlines()
        lines += [line for line in re.findall(r"`(xpos-hf \w+ [^`]+)`", text) if "..." not in line]
        lines = [re.sub(r"(^|\s+)#.*", "", line).strip() for line in lines]
        yield from (line for line in lines if line and not line.startswith(RUN_ELSEWHERE))


class Documented:
    """One command line of a page, with its largest numbers scaled down to suit the stand-ins."""

    def __init__(self, line, request):
        line = re.sub(r"(--reread \S*)512|(--mask \S*)64", r"\1\g<2>8", line)  # The stand-in has blocks of 16 tokens.
        line = re.sub(r"(?<=max_steps=)\d+", lambda steps: str(math.ceil(int(steps[0]) / 500)), line)
        self.fixture = request.getfixturevalue
        self.stdin = BOOK if line.startswith(PIPE) else ""
        self.launcher = next((name for name in LAUNCHERS if line.startswith(name)), "")
        start = f"{self.launcher} -m xpos_hf " if self.launcher else PIPE * bool(self.stdin) + "xpos-hf "
        assert line.startswith(start), "This test cannot run that program. If another test does, see RUN_ELSEWHERE."
        self.words = shlex.split(line.removeprefix(start))
        self.kind, self.arguments, self.unchecked = self.words[0], [], {}
        values = self.arguments
        for word in self.words[1:]:
            if word.startswith("--"):
                values = self.unchecked.setdefault(word, [])
            else:
                values.append(word)

    def take_all(self, option):
        """The values of an option that may be repeated. The caller must check their effect."""
        return self.unchecked.pop(option, [])

    def take(self, option, default=None):
        """The value of an option. The caller must check its effect."""
        [value] = self.take_all(option) or [default]
        return value

    def take_flag(self, option):
        return self.unchecked.pop(option, None) is not None

    def run(self, *added):
        """Runs the command with `added` arguments, requires success, and returns its output and its messages."""
        if self.launcher:
            result = python(*LAUNCHERS[self.launcher], "-m", "xpos_hf", *self.words, *added, env={"HF_HOME": "home"})
            return result.stdout, result.stderr
        self.fixture("monkeypatch").setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(self.stdin.encode())))
        code, output, messages = self.fixture("command")(*self.words, *added)
        assert code == 0, messages
        return output, messages

    def stand_in(self, name):
        """Saves a tiny model under a name that the pages use. Its large weights make every setting show."""
        tokenizer = self.fixture("tokenizer")
        if name == "smol-xpos":
            self.stand_in(SMOL)
            convert(SMOL, name)
            return
        if name == "my-model":
            model = AutoModelForCausalLM.from_pretrained(shutil.copytree(self.fixture("trained"), name))
        elif name == "openai-community/gpt2":
            model = GPT2LMHeadModel(GPT2Config(vocab_size=300, n_embd=8, n_layer=1, n_head=1))
        else:
            assert name in (SMOL, f"{SMOL}-Instruct"), "This model has no stand-in."
            model = LlamaForCausalLM(LlamaConfig(**SHAPE | {"vocab_size": 300}, max_position_embeddings=SMOL_CONTEXT))
        enlarge(model).save_pretrained(name)
        tokenizer.save_pretrained(name)
        write(Path(name), {"chat_template.jinja": CHAT_TEMPLATE} if "Instruct" in name else {})


def load(folder, **overrides):
    return AutoModelForCausalLM.from_pretrained(folder, **overrides), AutoTokenizer.from_pretrained(folder)


def weights_of(folder):
    return {name: x for name, x in load_file(Path(folder, "model.safetensors")).items() if x.is_floating_point()}


def read_json(*path):
    return json.loads(Path(*path).read_text(encoding="utf-8"))


def numbers_in(text):
    return [int(number) for number in text.split(",") if number]


@torch.no_grad()
def mean_loss(model, ids, length):
    """In nats per token, when each sequence of `ids` is read in separate pieces of `length` tokens."""
    pieces = zip(ids[:, :-1].split(length, dim=1), ids[:, 1:].split(length, dim=1), strict=True)
    losses = [torch.nn.functional.cross_entropy(model(x).logits.mT, y, reduction="none") for x, y in pieces]
    return float(torch.cat(losses, dim=1).mean())


def check_convert(command):
    [source], output = command.arguments, command.take("--output")
    command.stand_in(source)
    command.run()
    (original, original_tokenizer), (model, tokenizer) = load(source), load(output)
    size, decay = int(command.take("--block-size", SMOL_CONTEXT // 2)), command.take_flag("--decay")
    assert (model.config.model_type, model.config.blockwise, model.config.attention_block_size) == ("xpos", True, size)
    assert model.config.position_embedding_type == ("xpos" if decay else "rope")
    torch.testing.assert_close(weights_of(output), weights_of(source), atol=0, rtol=0)
    assert tokenizer.get_vocab() == original_tokenizer.get_vocab()
    assert tokenizer.chat_template == original_tokenizer.chat_template

    ids = random_ids(1, 2 * size + 50)
    with torch.no_grad():
        ours, theirs = (each(ids).logits.split(2 * size, dim=1) for each in (model, original))
    assert (error(ours[0], theirs[0]) < 1e-3) != decay  # Without the decay, the first two blocks are the original's.
    assert error(ours[1], theirs[1]) > 1e-2


def check_generate(command):
    [name] = command.arguments
    command.stand_in(name)
    prompt = command.take("--prompt")
    if file := command.take("--prompt-file"):
        prompt = command.stdin if file == "-" else Path(file).read_text(encoding="utf-8")
    options = {"max_new_tokens": int(command.take("--max-new-tokens", 200))}
    for option, keyword in {"--temperature": "temperature", "--top-p": "top_p"}.items():
        if value := command.take(option):
            options |= {keyword: float(value), "do_sample": True}
    if options.get("temperature") == 0:
        options = {"max_new_tokens": options["max_new_tokens"], "do_sample": False}
    seed, size = command.take("--seed"), command.take("--block-size")

    def continuation(**overrides):
        model, tokenizer = load(name, **overrides)
        inputs = tokenizer(prompt, return_tensors="pt")
        set_seed(int(seed or 0))
        new_tokens = model.generate(**inputs, **options)[0, inputs.input_ids.shape[1] :]
        return tokenizer.decode(new_tokens, skip_special_tokens=True) + "\n"

    output, _ = command.run(*[] if seed else ["--seed", 0])  # A model's own default may be to sample.
    assert len(output) > 10
    assert output == continuation(**{"attention_block_size": int(size)} if size else {})
    assert not size or output != continuation()


def check_chat(command):
    """The replies and the retrieved passages are those of a `Conversation`, and each option changes them."""
    [name] = command.arguments
    model, tokenizer = chat_pair(command.fixture("tokenizer"), training_length=512)
    model.save_pretrained(name)
    tokenizer.save_pretrained(name)
    options = {
        key: value for key in ("system", "file", "embeddings", "reranker") if (value := command.take(f"--{key}"))
    }
    filler = "".join(f"{text}\n" for text in sentences(100, words=5))
    book = f"{filler}\nMy zebra is Zed. {filler}\nA horse, a horse! My horse is Ned. {filler}"
    if file := options.get("file"):
        write(Path(), {file: book_formats().as_pdf(book) if file.endswith(".pdf") else book})
    if "embeddings" in options:
        embedding_model(options["embeddings"], [["zebra", "horse", "qq"]])
    if "reranker" in options:
        reranking_model(options["reranker"], "zebra")
    messages = ["the cat", "qq?" if "embeddings" in options else "zebra?"]  # Only embeddings know what "qq" means.

    def converse(file=None, **others):
        chat = Conversation(model, tokenizer, **others, max_new_tokens=12)
        if file:
            chat.read_file(file)
        return "".join(chat.send(message) + "\n" for message in messages), [x.text.strip() for x in chat.passages]

    command.stdin = "\n".join([*messages, "/sources"])
    output, sources = command.run("--max-new-tokens", 12)
    replies, passages = converse(**options)
    assert output == replies
    assert all(reply.strip() for reply in replies.splitlines())
    assert re.search(".*".join(map(re.escape, passages)), sources, re.DOTALL)
    assert not file or (file in sources and "is Zed" in sources)
    for left_out in options:
        assert converse(**{key: value for key, value in options.items() if key != left_out}) != (replies, passages)


def check_eval(command):
    """Perplexity is computed here from the logits. tests/evaluation compares the other measures with references."""
    for name in command.arguments:
        command.stand_in(name)
    output, _ = command.run("--max-documents", 2)
    folder = Path(command.take("--output"))
    measures = command.take("--measures", "perplexity,resolution,recall").split(",")
    assert set(measures) <= {"perplexity", "resolution", "recall", "retrieval"}, "A measure has no check."
    lengths = numbers_in(command.take("--lengths", "8,16,32,64,128"))  # By default, ¼ to 4 training lengths.
    ids = torch.tensor(
        [x[: max(lengths) + 1] for x in command.fixture("tokenizer")(TEXTS[command.take("--data")][:2]).input_ids]
    )
    sample = Sample(ids, target_bytes=1, documents_read=2)
    masks = [
        {"attention_block_size": int(mask)} if mask.isdecimal() else {"blockwise": mask != "full"}
        for mask in command.take("--mask", "blockwise").split(",")
    ]
    rereads = numbers_in(command.take("--reread", "0"))
    variants = [mask | {"reread_tokens": tokens} for mask, tokens in product(masks, rereads)]
    models = [(name, x) for name in command.arguments for x in (variants if name == "my-model" else [{}])]

    figures = {measure: [] for measure in measures}
    for (name, overrides), entry in zip(models, read_json(folder, "results.json")["models"], strict=True):
        model, tokenizer = load(name, **overrides)
        expected = {}
        if "perplexity" in measures:
            expected["perplexity", "perplexity"] = {n: math.exp(mean_loss(model, ids, n)) for n in lengths}
        if "resolution" in measures and name == "my-model":
            layers = {n: measure_resolution(model, sample, n, False)[0] for n in lengths}
            expected["resolution", "mean"] = {n: fmean(each.values()) for n, each in layers.items()}
        if "recall" in measures:
            recall = recall_by_distance(model, sample, [int(distance) for distance in entry["recall"]])
            expected["recall", "gain"] = {distance: result.gain for distance, result in recall.items()}
        if "retrieval" in measures:
            found = retrieval_by_length(model, tokenizer, sample, lengths, separately=any(rereads))
            expected["retrieval", "passages"] = {n: result.summary()["passages"] for n, result in found.items()}
        assert entry["model"] == name
        assert entry.keys() & {"perplexity", "resolution", "recall", "retrieval"} == {
            measure for measure, _ in expected
        }
        for (measure, field), values in expected.items():
            saved = {int(key): point[field] for key, point in entry[measure].items()}
            assert saved == pytest.approx(values, rel=1e-4, abs=1e-5)
            figures[measure].append(tuple(saved.values()))

    printed = [float(number.replace(",", "")) for number in re.findall(r"-?\d[\d,]*\.?\d*", output)]
    for measure, rows in figures.items():
        values = [value for row in rows for value in row]
        assert len(set(rows)) == len(rows), f"Two models or masks have the same {measure}."
        assert len(set(values)) > 1, f"Every {measure} is the same."
        assert all(pytest.approx(value, rel=1e-3, abs=0.006) in printed for value in values)
    assert {plot.read_bytes()[:4] for plot in folder.glob("*.png")} == {b"\x89PNG"}


def check_prepare(command):
    """The stored tokens spell the texts of the dataset's chosen configuration, and no others."""
    source, output, texts = Path(command.take("--data")), command.take("--output"), sentences(200)
    configs = [{"config_name": "default", "data_files": "other.jsonl"}]
    configs.append({"config_name": command.take("--config"), "data_files": "chosen.jsonl"})
    write(source, {"README.md": f"---\n{yaml.safe_dump({'configs': configs})}---\n"})
    write_documents(source / "chosen.jsonl", texts)
    write_documents(source / "other.jsonl", sentences(200, seed=1))
    command.run(*as_options(SMALL_MODEL | BRIEF))
    tokenizer, splits = AutoTokenizer.from_pretrained(output), datasets.load_dataset(output)
    assert splits.keys() == {"train", "validation"}
    rows = [row for split in splits.values() for row in split["input_ids"]]
    assert max(map(len, rows)) == BRIEF["data.row_length"]
    stored = tokenizer.decode([token for row in rows for token in row]).split(tokenizer.eos_token)
    assert sorted(filter(None, stored)) == sorted(texts)


def check_train(command):
    [recipe], output, start = command.arguments, Path(command.take("--output")), command.take("--from")
    asked = {key: yaml.safe_load(value) for key, value in (x.split("=", 1) for x in command.take_all("--set"))}
    added = ({} if start else SMALL_MODEL) | BRIEF
    added |= {"training.tokens_per_step": 1024} if recipe in ("small", "medium") else {}
    added = {key: value for key, value in added.items() if key not in asked}
    steps = (added | asked)["training.max_steps"]
    sources = {x.split(",")[0]: float(x.partition(",weight=")[2] or 1) for x in command.take_all("--data")}
    if "prepared" in sources:
        prepare(load_recipe(recipe, added), "my-texts", "prepared")
        sources = {"my-texts": 1}
    before = None
    if start:
        command.stand_in(start)
        before = weights_of(start)
    if continues := command.take_flag("--continue"):
        train(load_recipe(recipe, added | {"training.max_steps": steps - 1}), list(sources), output)
        before = weights_of(output)

    taken, stock = [], Trainer.training_step  # The `TrainingArguments` of each step that this process takes.
    command.fixture("monkeypatch").setattr(Trainer, "training_step", lambda *x: taken.append(x[0].args) or stock(*x))
    _, log = command.run(*as_options(added))
    assert f"in {steps} steps" in log
    for source, weight in sources.items():
        share = f".* {weight / sum(sources.values()):.0%} of the mix" * (len(sources) > 1)
        assert re.search(f"Epochs .*{source}{share}", log)
    if command.take_flag("--dry-run"):
        assert not output.exists()
        assert re.search(r"Time +about \d", log)
        asked.pop("training.max_steps", None)  # The plan has shown it. A dry run takes only the steps that it times.
        assert {key: getattr(taken[0], key.removeprefix("training.")) for key in asked} == asked
        return

    saved = yaml.safe_load((output / "recipe.yaml").read_text(encoding="utf-8"))
    assert {key: saved[key.split(".")[0]][key.split(".")[1]] for key in asked | added} == asked | added
    assert read_json(output, "_run.json")["finished"]
    assert step_of(last_whole_checkpoint(output)) == steps
    assert not continues or len(taken) == 1
    model, tokenizer = load(output)
    after = weights_of(output)
    if before is None:  # An untrained model guesses evenly among its tokens.
        ids = torch.tensor([tokenizer(TEXTS["held-out-texts"][0][:2000]).input_ids])
        assert mean_loss(model, ids, 32) < math.log(model.config.vocab_size) - 0.1
    else:
        lora = load_recipe(recipe).lora
        trained = {name for name in before if not lora.rank or name.split(".")[-2] in lora.target_modules}
        assert {name for name in before if not torch.equal(before[name], after[name])} == trained != set()
    if "torchrun" in command.launcher:
        assert re.search(r"Device +2 ", log)
    if asked.get("training.fsdp"):  # Here Accelerate starts only one process.
        again = python(*TORCHRUN, "-m", "xpos_hf", *command.words, *as_options(added), "--overwrite")
        assert "plain DDP" in again.stderr


def check_push(command):
    (folder, repository), hub = command.arguments, command.fixture("hub")
    shutil.copytree(command.fixture("trained"), folder)
    output = python("-m", "xpos_hf", *command.words, env=hub.env).stdout
    assert output.strip() == f"{hub.url}/{repository}"
    assert (repository in hub.private) != command.take_flag("--public")
    files = hub.repos[repository][-1]
    for name in ("model.safetensors", "config.json", "tokenizer.json", "modeling_xpos.py"):
        assert files[name] == Path(folder, name).read_bytes()
    assert repository in files["README.md"].decode()
    assert not [name for name in files if name.startswith(("checkpoint-", "_run"))]
    model, _ = load(write(Path("downloaded"), files))
    assert model.config.model_type == "xpos"


def check_check(command):
    """Every error in the report is a measured one: within its limit, and larger in 16 bits than in 32."""
    assert not command.arguments, "A check of a given model has no check here."
    output, _ = command.run()
    worst = {}
    for back_end, dtype, cells in re.findall(r"\| (\w+) +\| (b?float\d\d) +\|(.*)", output):
        *errors, allowed = map(float, re.findall(r"\d\.\de[-+]\d\d", cells))
        worst[back_end, dtype] = max(errors)
        assert worst[back_end, dtype] <= allowed
    for back_end in ("xpos_blockwise", "eager"):
        assert 0 < worst[back_end, "float32"] < worst[back_end, "float16"] < worst[back_end, "bfloat16"]
    speeds = re.findall(r"\| ([\d,]+) +\| ([\d,]+) +\| ([\d.]+)×", output)
    assert speeds
    for ours, llama, ratio in ([float(cell.replace(",", "")) for cell in row] for row in speeds):
        assert ratio == pytest.approx(ours / llama, rel=0.05, abs=0.01)


CHECKS = {
    "chat": check_chat,
    "check": check_check,
    "convert": check_convert,
    "eval": check_eval,
    "generate": check_generate,
    "prepare": check_prepare,
    "push": check_push,
    "train": check_train,
}
LINES = sorted(set(documented_commands()))


def test_the_pages_show_the_kinds_of_command_that_have_a_check(request):
    assert {Documented(line, request).kind for line in LINES} == CHECKS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("line", LINES, ids=lambda line: line[:80])
def test_a_documented_command_has_its_effect(line, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, texts in TEXTS.items():
        write(tmp_path / folder, {f"{index}.txt": text for index, text in enumerate(texts)})
    write(tmp_path, {"book.txt": BOOK})
    command = Documented(line, request)
    CHECKS[command.kind](command)
    assert not command.unchecked, f"check_{command.kind} does not examine the effect of these options."
