"""The documented commands run, on small stand-ins for the models and texts that they name."""

import io
import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import (
    CHAT_TEMPLATE,
    QUICK,
    SHAPE,
    TORCHRUN,
    as_options,
    book_formats,
    embedding_model,
    python,
    reranking_model,
    sentences,
    write,
    write_documents,
)
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from xpos_hf.convert import convert
from xpos_hf.training import load_recipe, prepare, train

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
BRIEF = {"training.max_steps": 2, "data.row_length": 64, "data.validation_tokens": 256}
LAUNCHERS = {"torchrun --nproc-per-node 8": TORCHRUN, "accelerate launch": ["-m", "accelerate.commands.launch"]}


def documented_commands():
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))):
        text = page.read_text(encoding="utf-8")
        lines = "".join(re.findall(r"```bash\n(.*?)```", text, re.DOTALL)).replace("\\\n", "").splitlines()
        lines += [line for line in re.findall(r"`(xpos-hf \w+ [^`]+)`", text) if "..." not in line]
        yield from (line for line in lines if not line.startswith(RUN_ELSEWHERE))


@pytest.mark.slow
@pytest.mark.parametrize("line", sorted(set(documented_commands())), ids=lambda line: line[:60])
def test_a_documented_command_runs(line, command, hub, trained, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = sentences(3, words=17_000)
    for folder in ("my-texts", "held-out-texts", "more-texts"):
        write(tmp_path / folder, {f"{index}.txt": text for index, text in enumerate(texts)})
    write(tmp_path, {"book.txt": texts[0][:9000]})
    for name in ("my-model", "my-chat-model"):
        if f"--output {name}" not in line:
            write(
                shutil.copytree(trained, tmp_path / name),
                {"chat_template.jinja": CHAT_TEMPLATE} if "chat" in name else {},
            )
    gpt = GPT2LMHeadModel(GPT2Config(vocab_size=300, n_embd=8, n_layer=1, n_head=1))
    llama = LlamaForCausalLM(LlamaConfig(**SHAPE | {"vocab_size": 300}))
    smol = "HuggingFaceTB/SmolLM2-135M"
    for name, model in {"openai-community/gpt2": gpt, smol: llama, f"{smol}-Instruct": llama}.items():
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)
    if "--embeddings" in line:
        embedding_model("sentence-transformers/all-MiniLM-L6-v2", [["cat", "dog"]])
        reranking_model("cross-encoder/ms-marco-MiniLM-L6-v2", "cat")
        write(tmp_path, {"book.pdf": book_formats().as_pdf(texts[0][:9000])})
    if "smol-xpos" in line and "--output smol-xpos" not in line:
        convert(smol, "smol-xpos")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path("book.txt").read_bytes())))

    line = re.sub(r"(--reread \S*)512", r"\g<1>8", line)  # The stand-ins have blocks of 16.
    launcher = next((name for name in LAUNCHERS if line.startswith(name)), "")
    words = shlex.split(line.removeprefix("cat book.txt | ").removeprefix(launcher), comments=True)
    if "fineweb-edu" in line:
        card = "---\nconfigs:\n- config_name: sample-10BT\n  data_files: a.jsonl\n---\n"
        write_documents(write(Path(words[4]), {"README.md": card}) / "a.jsonl", texts)
    if "--data prepared" in line:
        prepare(load_recipe("medium", QUICK | {"data.row_length": 64}), "my-texts", "prepared")
    if "--continue" in words:
        first = load_recipe("tiny", QUICK | {"model.num_attention_heads": 4} | BRIEF | {"training.max_steps": 1})
        train(first, "my-texts", "longer")
    if "train" in words or "prepare" in words:
        shape = {} if "--from" in words else QUICK | {"model.num_attention_heads": 4}
        batch = {"training.tokens_per_step": 1024} if {"small", "medium"} & set(words) else {}
        words += as_options(shape | batch | BRIEF)
    if launcher:
        assert "Saved the model" in python(*LAUNCHERS[launcher], *words, env={"HF_HOME": str(tmp_path)}).stderr
        if "training.fsdp=true" in words:  # Here Accelerate starts only one process.
            assert "plain DDP" in python(*TORCHRUN, *words, "--overwrite").stderr
    elif "push" in words:
        python("-m", "xpos_hf", *words[1:], env=hub.env)
        assert "your-name/my-model" in hub.repos
    else:
        code, _, errors = command(*words[1:], *["--max-documents", 2] * ("eval" in words))
        assert (words[0], code) == ("xpos-hf", 0), errors
