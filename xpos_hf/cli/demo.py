"""`xpos-hf demo`: trains a tiny model and tests its long-range recall, with no network and no GPU."""

import sysconfig
import tempfile
import tokenize
from pathlib import Path
from typing import Any

import datasets
from transformers import AutoTokenizer

from ..evaluation import leading_tokens, perplexity_by_length
from ..support.folders import locked
from ..support.loading import load_for_inference
from ..support.manifest import staged
from ..support.plots import Curve, plot_lines
from ..support.terminal import print_table, printable
from ..training import load_recipe, train
from .completion import stream_completion

_LENGTH = 512
_SETTINGS = {
    "model.vocab_size": 1024,
    "model.intermediate_size": 256,
    "model.training_length": 128,  # A block of 64 tokens has room for a passage that is reread.
    "model.xpos_scale_base": 256,
    "data.row_length": _LENGTH,
    "data.validation_tokens": 16_384,
    "data.copying": 0.5,
    "data.long_rows": 0.08,
    "data.long_row_length": 4096,
    "training.max_steps": 600,
    "training.eval_steps": 300,
    "training.save_strategy": "no",
    "card.data_name": "the source code of Python's standard library, by the Python project's contributors",
}
_QUESTION = 'secret_password = "'
_ANSWER = "purple walrus"
_RECALLS = ((2000, "Its global layer", 0), (20_000, "Its global layer", 0), (20_000, "Rereading", 32))
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


def run_demo(output: Path, overwrite: bool) -> None:
    datasets.disable_progress_bars()
    sources = _standard_library()
    held_out = sources[::12]
    with tempfile.TemporaryDirectory() as data:
        training = [text for index, text in enumerate(sources) if index % 12]
        for split, texts in (("train", training), ("validation", held_out)):
            datasets.Dataset.from_dict({"text": texts}).to_parquet(Path(data, f"{split}.parquet"))
        train(load_recipe("mini-long", _SETTINGS), data, output, overwrite=overwrite)

    tokenizer = AutoTokenizer.from_pretrained(output)
    model = load_for_inference(output, device="cpu")
    lengths = [_LENGTH * factor for factor in (1, 2, 4, 8)]
    sample = leading_tokens(held_out, tokenizer, lengths[-1], max_documents=8)
    results = perplexity_by_length(model, sample, lengths).values()
    perplexities = [x.perplexity for x in results]
    errors = [x.perplexity_error for x in results]
    rows = [[str(n), f"{n // _LENGTH}×", f"{value:.2f}"] for n, value in zip(lengths, perplexities, strict=True)]
    print_table(f"On {len(sample.tokens)} held-out files", ["Length", "Against its usual rows", "Perplexity"], rows)

    code = max(held_out, key=len)[:20_000].rpartition("\n    def ")[0]
    prompt = code + "\n    def"
    print(f"\nA prompt of {len(tokenizer(prompt)['input_ids']):,} tokens ends with:\n\n{printable(prompt[-200:])}")
    print("\nThe model goes on:\n", flush=True)
    stream_completion(model, tokenizer, prompt, seed=0, max_new_tokens=80, do_sample=True, temperature=0.7)
    _show_recall(model, tokenizer, code)

    with locked(output), staged(output) as folder:
        plot_lines(
            folder / "perplexity.png",
            [Curve("xPos, with a global layer", lengths, perplexities, errors)],
            title="Held-out perplexity by length",
            x_label="Length (tokens)",
            y_label="Perplexity",
            note=f"± one standard error over {len(sample.tokens)} files, the same at every length",
            log_x=True,
            marks={_LENGTH: "usual rows"},
        )
    print(f"\nThe model, its card and perplexity.png are in {printable(str(output))}.")


def _show_recall(model: Any, tokenizer: Any, code: str) -> None:
    fact = f'{_QUESTION}{_ANSWER}"'
    rows = []
    for characters, way, budget in _RECALLS:
        ids = tokenizer(f"{fact}\n\n{code[:characters]}\n\n{_QUESTION}", return_tensors="pt")["input_ids"]
        reply = model.generate(ids, max_new_tokens=16, reread_tokens=budget)[0, ids.shape[1] :]
        rows.append([f"{ids.shape[1]:,}", way, tokenizer.decode(reply).split('"')[0].split("\n")[0]])
    title = f"A prompt starts with {fact}, and asks at its end. A block has {model.config.attention_block_size} tokens"
    print_table(title, ["Tokens", "With", "Reply"], rows)
    print("\nThis is a short run of the recipe mini-long. xpos_hf.DEMO_MODEL recalls from a million tokens.")


def _standard_library() -> list[str]:
    """Return the source files of Python's standard library, without its tests and generated tables."""
    root = Path(sysconfig.get_path("stdlib"))
    texts = []
    for path in sorted(root.rglob("*.py")):
        if not _LEFT_OUT & set(path.relative_to(root).parts):
            with tokenize.open(path) as file:
                texts.append(file.read())
    return [text for text in texts if text.strip()]
