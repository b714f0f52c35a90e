"""The `xpos-hf` command: arguments and messages only. Each command imports its workflow when it runs."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ..errors import InputError, first_line
from ..support.terminal import console, print_table, printable, show_messages

app = typer.Typer(
    help="Language models with xPos position embeddings and blockwise causal attention.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_READING = "Reading the data"
Output = Annotated[Path, Option("--output", "-o", help="A new or empty folder.", show_default=False)]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a finished run, or another recipe's.")]
Source = Annotated[str, Option("--data", help="A file, a folder, a glob or a Hub dataset.", show_default=False)]
TextColumn = Annotated[str | None, Option(help="The column that holds the text.", rich_help_panel=_READING)]
Split = Annotated[str | None, Option(help="The split to read.", rich_help_panel=_READING)]
Config = Annotated[str | None, Option(help="The configuration of a Hub dataset.", rich_help_panel=_READING)]
Encoding = Annotated[str | None, Option(help="The files' encoding, if not UTF-8.", rich_help_panel=_READING)]
Separator = Annotated[
    str | None, Option(help=r"Text between the documents in a text file; \n is a line break.", rich_help_panel=_READING)
]
Lookback = Annotated[
    int | None,
    Option(min=0, metavar="K", help="Recall text beyond two blocks, with a cache that grows. Try 4; 0 is off."),
]


@app.command()
def demo(output: Output = Path("xpos-demo"), overwrite: Overwrite = False) -> None:
    """Train a tiny model on Python's own source, and run it at 16 times its training length."""
    from .demo import run_demo

    run_demo(output, overwrite)


@app.command()
def train(
    recipe: Annotated[str, Argument(help="tiny, tiny-mixed, small, medium, tune, tune-lora, or a YAML file.")],
    data: Source,
    output: Annotated[Path, Option("--output", "-o", help="A new or empty folder, or that of a run to resume.")],
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override the recipe.")] = None,
    start_from: Annotated[str | None, Option("--from", help="An xPos checkpoint to start from.")] = None,
    tokenizer: Annotated[str | None, Option(help="A folder or Hub name. By default one is trained.")] = None,
    overwrite: Overwrite = False,
    text_column: TextColumn = None,
    split: Split = None,
    config: Config = None,
    separator: Separator = None,
    encoding: Encoding = None,
    streaming: Annotated[
        bool, Option("--streaming", help="Write no tokens to disk.", rich_help_panel=_READING)
    ] = False,
) -> None:
    """Train a model from a recipe. The same command resumes a run that was stopped."""
    from .. import training
    from ..training.recipe import parse_settings

    reading = _reading(text_column, split, config, separator, encoding)
    reading |= _given(tokenizer=tokenizer, streaming=streaming or None)
    overrides = parse_settings(settings or []) | {f"data.{key}": value for key, value in reading.items()}
    loaded = training.load_recipe(recipe, overrides | _given(start_from=start_from))
    try:
        training.train(loaded, data, output, overwrite=overwrite)
    except KeyboardInterrupt:
        console.print("Stopped. The same command resumes from the last checkpoint.")
        raise typer.Exit(130) from None


@app.command("eval")
def evaluate(
    models: Annotated[list[str], Argument(help="Folders or Hub names of causal language models.")],
    data: Source,
    output: Output,
    lengths: Annotated[str | None, Option(help="Such as 256,512. By default ¼ to 4 training lengths.")] = None,
    distances: Annotated[str | None, Option(help="For recall. By default powers of two.")] = None,
    masks: Annotated[str | None, Option("--mask", help="blockwise, full or a block size; or several.")] = None,
    lookback: Annotated[str | None, Option(metavar="K", help="Look-back keys, such as 4; or several: 0,4.")] = None,
    measures: Annotated[str, Option(help="There are also retrieval and documents.")] = "perplexity,resolution,recall",
    targets: Annotated[int | None, Option(min=1, help="Tokens scored per document; by default the top length.")] = None,
    max_documents: Annotated[int, Option(min=1, help="How many documents to score.")] = 32,
    update_card: Annotated[bool, Option("--update-card", help="Add the tables to each model's card.")] = False,
    text_column: TextColumn = None,
    split: Split = None,
    config: Config = None,
    separator: Separator = None,
    encoding: Encoding = None,
) -> None:
    """Measure perplexity by length, attention resolution, recall by distance, and retrieval."""
    from .. import evaluation
    from ..evaluation.report import tables

    results = evaluation.evaluate(
        models,
        data,
        output,
        lengths=_numbers("--lengths", lengths),
        distances=_numbers("--distances", distances),
        masks=_words(masks) if masks else None,
        lookback=_numbers("--lookback", lookback),
        measures=_words(measures),
        targets=targets,
        max_documents=max_documents,
        update_card=update_card,
        **_reading(text_column, split, config, separator, encoding),
    )
    for table in tables(results):
        print_table(*table)
    console.print(printable(f"results.json and the plots are in {output}."))


@app.command()
def generate(
    model: Annotated[str, Argument(help="A folder or a Hub name.")],
    prompt: Annotated[str | None, Option(help="The text to continue.")] = None,
    prompt_file: Annotated[Path | None, Option(help="A file of up to 20 MB; - is standard input.")] = None,
    max_new_tokens: Annotated[int, Option(min=1)] = 200,
    temperature: Annotated[float | None, Option(min=0, help="0 is greedy. By default as the model says.")] = None,
    top_k: Annotated[int | None, Option(min=0, help="Sample from this many tokens; 0 is all.")] = None,
    top_p: Annotated[float | None, Option(min=0, max=1, help="Sample from this much probability.")] = None,
    repetition_penalty: Annotated[float | None, Option(min=0.01, help="Above 1 discourages repeats.")] = None,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1, help="Makes sampling repeatable.")] = None,
    encoding: Annotated[str, Option(help="That of the prompt file.")] = "utf-8",
    lookback: Lookback = None,
) -> None:
    """Continue a prompt of any length, on standard output."""
    from ..support.loading import load_for_inference, load_tokenizer
    from .completion import read_prompt, stream_completion

    if (prompt is None) == (prompt_file is None):
        raise InputError("Give one of --prompt and --prompt-file.")
    text = prompt if prompt_file is None else read_prompt(prompt_file, encoding)
    if not text or text.isspace():
        raise InputError("The prompt is empty.")
    if re.search("[\ud800-\udfff]", text):
        raise InputError("The prompt is not valid UTF-8.")
    sampling = {} if temperature == 0 else _given(temperature=temperature, top_k=top_k, top_p=top_p)
    options = _given(max_new_tokens=max_new_tokens, repetition_penalty=repetition_penalty, **sampling)
    if sampling or temperature == 0:
        options["do_sample"] = bool(sampling)
    loaded = load_for_inference(model, **_given(lookback_keys=lookback))
    stream_completion(loaded, load_tokenizer(model), text, seed, **options)


@app.command()
def convert(
    model: Annotated[str, Argument(help="A Llama, Mistral, Qwen2, Qwen3 or Phi-3: a folder or a Hub name.")],
    output: Output,
    block_size: Annotated[int | None, Option(help="By default 1024, or half the model's context if less.")] = None,
    sinks: Annotated[int | None, Option(help="Leading tokens that stay visible. By default 4.")] = None,
    scale_base: Annotated[float | None, Option(help="Apply the decay at this scale; larger is slower.")] = None,
    decay: Annotated[bool | None, Option(help="Apply xPos's decay, if you will tune the model.")] = None,
    lookback: Lookback = None,
) -> None:
    """Give a pretrained RoPE model blockwise attention, so that it runs at any length."""
    from huggingface_hub.utils import enable_progress_bars

    from ..convert import convert
    from ..convert.conversion import describe_memory

    if console.is_terminal and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        enable_progress_bars()
    options = _given(block_size=block_size, num_sink_tokens=sinks, scale_base=scale_base, lookback_keys=lookback)
    config = convert(model, output, decay=decay, **options)
    console.print(printable(f"Saved the model in {output}.\n{describe_memory(config)}"))


@app.command()
def push(
    folder: Annotated[Path, Argument(help="A saved model.")],
    repo_id: Annotated[str, Argument(help="Such as your-name/your-model.")],
    private: Annotated[bool, Option("--private", help="Make the repository private.")] = False,
) -> None:
    """Upload a model's weights, code, tokenizer and card to the Hub."""
    from ..hub import push

    print(push(folder, repo_id, private=private or None))


def main() -> None:
    from transformers.utils import logging as transformers_logging

    show_messages()
    transformers_logging.disable_progress_bar()
    try:
        app(prog_name="xpos-hf")
    except (InputError, OSError) as error:
        is_file_error = isinstance(error, OSError) and error.filename is not None
        reason = f"{error.filename}: {error.strerror}." if is_file_error else first_line(error)  # type: ignore[union-attr]
        if os.environ.get("LOCAL_RANK", "0") == "0":
            console.print(printable(f"Error: {reason}"), style="red")
        sys.exit(1)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _reading(
    text_column: str | None, split: str | None, config: str | None, separator: str | None, encoding: str | None
) -> dict[str, Any]:
    separator = separator and separator.replace(r"\n", "\n").replace(r"\t", "\t")
    return _given(text_column=text_column, split=split, config=config, separator=separator, encoding=encoding)


def _words(text: str) -> list[str]:
    return re.findall(r"[^,;\s]+", text.lower())


def _numbers(option: str, text: str | None) -> list[int] | None:
    if text is None:
        return None
    words = _words(text)
    if not words or not all(re.fullmatch(r"0|[1-9]\d*", word) for word in words):
        raise InputError(f"{option} takes whole numbers between commas, such as 256,1024; got {text!r}.")
    return [int(word) for word in words]
