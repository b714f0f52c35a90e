"""Tiny models that react strongly to positions, and comparisons."""

import copy
import json
import os
import random
import re
import runpy
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from flash_on_cpu import flash_on_cpu
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, Trainer

from xpos_hf import XPosConfig, XPosForCausalLM
from xpos_hf.model import cache, planning, sequences, varlen_kernel
from xpos_hf.training import load_recipe, train

VOCAB = 50
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
}


def enlarge(model, seed=0):
    """Freshly initialised weights give almost uniform attention, under which wrong positions would pass."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.25 + ("norm" in name))
    return model.eval()


def tiny_model(seed=0, **overrides):
    """Blocks of 4 tokens."""
    return enlarge(XPosForCausalLM(XPosConfig(**{**SHAPE, "training_length": 8, **overrides})), seed)


def llama_weights(model):
    """The state dict without the trained length, which Llama does not have."""
    return {name: weight for name, weight in model.state_dict().items() if "trained_length" not in name}


def llama_twin(model):
    llama = LlamaForCausalLM(LlamaConfig(**SHAPE)).eval()
    llama.load_state_dict(llama_weights(model))
    return llama


class KernelLog(TorchDispatchMode):
    """`largest` and `total` count the elements of results that are no views; `largest_new` of those not in place."""

    def __init__(self):
        super().__init__()
        self.largest_new = 0
        self.largest, self.total, self.names, self.dtypes = 0, 0, set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        outputs = [x for x in (result if isinstance(result, tuple | list) else [result]) if isinstance(x, torch.Tensor)]
        sizes = [] if function.is_view else [output.numel() for output in outputs]
        self.largest, self.total = max([self.largest, *sizes]), self.total + sum(sizes)
        self.largest_new = max([self.largest_new, *sizes * (not function._schema.is_mutable)])
        self.dtypes |= {output.dtype for output in outputs}
        self.names.add(str(function))
        return result


@contextmanager
def spied_varlen():
    """Yields a mock that records the calls of torch's `varlen_attn`, which now runs on a CPU."""
    kernel = mock.Mock(side_effect=varlen_kernel._kernel())
    with flash_on_cpu(), mock.patch.object(varlen_kernel, "_kernel", lambda: kernel):
        yield kernel


@contextmanager
def varlen_stand_in():
    """The same, and `xpos_varlen` is allowed on any device."""
    with (
        mock.patch("xpos_hf.training.recipe.arguments.require_varlen"),
        mock.patch("xpos_hf.model.layout_choice.require_varlen"),
        spied_varlen() as kernel,
    ):
        yield kernel


@contextmanager
def as_if_wide():
    """Blocks of a few tokens take the paths of those of thousands."""
    with (
        mock.patch.object(planning, "WIDEST_MASKED_BLOCK", 0),
        mock.patch.object(planning, "WIDE_CHUNK_TOKENS", dict.fromkeys(planning.WIDE_CHUNK_TOKENS, 3)),
        mock.patch.multiple(sequences, QUERIES_IN_A_WIDE_STRIP=2, _KEYS_FOR_A_MASK=0),
        mock.patch.object(cache, "_STATIC_SLOTS_STEP", 2),
    ):
        yield


def random_ids(*shape, seed=0):
    return torch.randint(1, VOCAB, shape, generator=torch.Generator().manual_seed(seed))


def left_padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    return ids, (ids != 0).long()


def error(actual, expected):
    """The largest difference, relative to the largest expected value."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).abs().max() / expected.abs().max())


def assert_close(actual, expected, tolerance=1e-4):
    assert error(actual, expected) < tolerance


def stored_bytes(cache):
    tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values, layer.state)]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors if tensor is not None)


def sentences(count, words=40, seed=0):
    """Documents of made-up text."""
    rng, vocabulary = random.Random(seed), ["the", "cat", "dog", "sat", "ran", "on", "under", "a", "mat", "café", "and"]
    return [f"{index}: " + " ".join(rng.choices(vocabulary, k=words)) + "." for index in range(count)]


def write_documents(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


# Overrides that make the `tiny` recipe run in a second.
QUICK = {
    "model.vocab_size": 300,
    "model.hidden_size": 32,
    "model.intermediate_size": 48,
    "model.num_hidden_layers": 2,
    "model.training_length": 32,
    "training.max_steps": 20,
    "training.per_device_train_batch_size": 4,
    "training.learning_rate": 1e-2,
    "training.logging_steps": 5,
    "training.eval_steps": 10,
    "training.save_steps": 5,
}


def quick(**more):
    """That recipe, with more overrides as `section__key=value`."""
    return load_recipe("tiny", QUICK | {key.replace("__", "."): value for key, value in more.items()})


def during_step(monkeypatch, step, action):
    """Returns the steps that are taken from now on."""
    taken, stock = [], Trainer.training_step

    def training_step(self, *args):
        taken.append(self.state.global_step + 1)
        if taken[-1] == step:
            action()
        return stock(self, *args)

    monkeypatch.setattr(Trainer, "training_step", training_step)
    return taken


def stop_at(step, recipe, corpus, folder, number=signal.SIGTERM, **options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises((SystemExit, KeyboardInterrupt)):
        during_step(patch, step, lambda: os.kill(os.getpid(), number))
        train(recipe, corpus, folder, **options)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


# What users keep beside a model, some of it under names much like the model's own.
USERS_FILES = dict.fromkeys(
    [
        *(".env", "data/diary.txt", "vocab.csv", "vocab.txt", "tokenizer.ipynb", "model-old.safetensors"),
        *("model_best.safetensors", "NOTICE-to-staff.docx", "adapter/mine.txt", "chat_template.bak"),
        *("checkpoint-7/model.safetensors", "checkpoint-notes/a.txt"),
    ],
    "private",
)


def spaced_tokenizer(texts=("the cat sat on a mat and ran",)):
    """As Llama 2's: it adds BOS, puts a space before each text, and falls back to bytes."""
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        *sorted(set("".join(texts)) - {" "}),
    ]
    merges = [("▁", letter) for letter in pieces[260:]]
    vocabulary = {piece: index for index, piece in enumerate(pieces + ["".join(merge) for merge in merges])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True, unk_token="<unk>"))
    steps = tokenizers.normalizers
    backend.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=64, **special)


def as_options(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def weights_in(folder):
    weights = sorted(load_file(folder / "model.safetensors").items())
    return torch.cat([weight.flatten() for _, weight in weights if weight.is_floating_point()])


def python(*arguments, env=None, cwd=None, check=True):
    """A new process. It cannot reach a Hub unless `env` names one."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | (env or {})
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 or not check, result.stderr[-4000:]
    return result


TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
# No heartbeat: after a signal, torchrun leaves that thread running, and aborts if it beats while Python exits.
TORCHRUN += ["--local-addr=127.0.0.1", "--rdzv-conf=keep_alive_interval=86400"]

WITHOUT_PACKAGE = "import sys; sys.modules['xpos_hf'] = None\n"

# For a new process on Linux: how many MiB the resident memory has peaked at.
PEAK_MIB = """
def peak_mib():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
"""

CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role[0] }}>{{ message.content }}<|endoftext|>\n{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)


def chat_pair(tokenizer, template=CHAT_TEMPLATE, **fields):
    """A model with blocks of 32 whose replies are words, and a copy of the tokenizer with a chat template."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template
    model = tiny_model(**{"vocab_size": len(tokenizer), "training_length": 64} | fields)
    is_words = [re.fullmatch("[a-z ]+", tokenizer.decode([token])) for token in range(len(tokenizer))]
    suppressed = [token for token, match in enumerate(is_words) if not match]
    model.generation_config.update(max_new_tokens=12, pad_token_id=0, suppress_tokens=suppressed)
    return model, tokenizer


def book_formats():
    """The experiments' writers of PDF, Word and EPUB files."""
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "scripts/experiments/book_formats.py")))


def reranking_model(folder, liked):
    """A cross-encoder that scores a passage by how much of it is the word `liked`."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", liked]
    shape = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=6, num_labels=1, **shape))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(name.endswith("LayerNorm.weight"))
        model.bert.embeddings.word_embeddings.weight[:] = torch.tensor([[0, 0, 1, -1]] * 5 + [[1, -1, 0, 0]])
        attention = model.bert.encoder.layer[0].attention
        for linear in (attention.self.value, attention.output.dense, model.bert.pooler.dense, model.classifier):
            torch.nn.init.eye_(linear.weight)
    model.save_pretrained(folder)
    transformers.BertTokenizer({word: at for at, word in enumerate(words)}, model_max_length=512).save_pretrained(
        folder
    )
    return folder


def embedding_model(folder, synonyms):
    """A sentence-transformers model that knows only some groups of words, and gives each group one vector."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    groups = {"?": 0} | {word: group for group, words in enumerate(synonyms, 1) for word in words}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(groups)}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    vectors = torch.eye(len(synonyms) + 1)[list(groups.values())]
    SentenceTransformer(modules=[StaticEmbedding(backend, vectors)]).save(str(folder), create_model_card=False)
