"""The commands, options and help texts of `xpos-hf`.

Each command imports its implementation only when it runs, and by its absolute name. That lets `xpos_hf_cli.py` run this
file without importing the package or torch, so that `--help` and a mistyped option are answered at once.
"""

import inspect
import os
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

# Typer keeps the line breaks of every paragraph but the first, so those paragraphs are wrapped for 80 columns.
_OVERVIEW = """Train, convert, evaluate and run language models with xPos position embeddings and blockwise causal
attention.

Blockwise attention splits a text into blocks of a fixed number of tokens.
Each token attends to its own block and the previous one, so the model can
run on texts much longer than those it was trained on.

To try the small model that comes with the package:

  xpos-hf generate demo --prompt "It was late in the evening when"
"""

app = typer.Typer(
    help=_OVERVIEW,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",
    context_settings={"help_option_names": ["--help", "-h"]},
)

# Written out here, since importing the recipes would import torch. A test compares this list with the shipped files.
_RECIPES = """Recipes that train a new model:
  tiny        0.9M parameters; takes minutes on a CPU
  tiny-mixed  tiny, with retention instead of attention in two layers
  mini        the tiny model, trained until it can repeat earlier passages
  mini-long   1.1M parameters, with a global layer for long-range recall
  demo-model  3.8M parameters; the recipe of the bundled demo model
  small       124M parameters, for one GPU
  small-long  small, with one global layer in four and longer sequences
  medium      about 360M parameters; the shape used in the xPos paper

Recipes that fine-tune the checkpoint given with --from:
  tune        a short fine-tuning of all weights
  tune-lora   a short fine-tuning with LoRA (needs PEFT)
  tune-decay  regains recall lost by converting with --decay (needs PEFT)

A global layer attends to the whole text, not only to two blocks. Retention
is a recurrent form of attention without the softmax.
"""

_READING = "Reading the data"
_CONTINUING = "Continuing a run with changes"
_SAMPLING = "Sampling"
_LONG_TEXTS = "Long texts"

_SOURCE = "a file, a folder, a glob in quotes, or the name of a Hub dataset."
_DEMO = "The name 'demo' means the small model that comes with xpos-hf, unless a file or folder has that name."


def _option(text: str, *flags: str, panel: str | None = None, **settings: Any) -> Any:
    """Return a Typer option with the help `text`, which is listed under the heading `panel`."""
    return Option(*flags, help=text, rich_help_panel=panel, **settings)


Output = Annotated[
    Path, _option("The folder to write to. It must be new or empty.", "--output", "-o", show_default=False)
]
Overwrite = Annotated[
    bool, _option("Replace a finished run, or a run with other settings, in the output folder.", "--overwrite")
]
Recipe = Annotated[str, Argument(help="The name of a recipe from the list above, or the path of a YAML recipe.")]
Sources = Annotated[
    list[str] | None,
    _option(
        f"The training text or chats: {_SOURCE} Repeat the option to mix several sources. A source's own options "
        "follow its path, as in --data 'A,text_column=body,weight=3'.",
        "--data",
    ),
]
Settings = Annotated[
    list[str] | None,
    _option(
        "Override a key of the recipe, as in --set training.max_steps=500. May be repeated.",
        "--set",
        metavar="KEY=VALUE",
    ),
]
Tokenizer = Annotated[
    str | None,
    _option("The folder or Hub name of a tokenizer. By default a new model gets one that is trained on your data."),
]
KeepSpecialTokens = Annotated[
    bool,
    _option(
        "Treat a literal <|endoftext|> or the like in the data as the special token. By default it stays text.",
        "--keep-special-tokens",
        panel=_READING,
    ),
]
MaxLeftOut = Annotated[
    float | None,
    _option(
        "Stop if more than this fraction of a source cannot be used, such as files of unsupported types. "
        "By default 0.01.",
        min=0,
        max=1,
        panel=_READING,
    ),
]
TextColumn = Annotated[
    list[str] | None,
    _option("The column of a table or dataset that holds the text. By default the one named 'text'.", panel=_READING),
]
Split = Annotated[
    list[str] | None, _option("The dataset split to read, such as 'train'; 'all' reads every file.", panel=_READING)
]
Config = Annotated[list[str] | None, _option("The configuration (subset) of a Hub dataset.", panel=_READING)]
Encoding = Annotated[list[str] | None, _option("The text encoding of the files. By default UTF-8.", panel=_READING)]
Separator = Annotated[
    list[str] | None,
    _option(
        r"The string that separates documents in a text file; \n is a line break. By default a file is one document.",
        panel=_READING,
    ),
]
Lookback = Annotated[
    int | None,
    _option(
        "Look-back, an alternative to --reread: each attention head also attends to the K best-matching keys from "
        "before its two blocks. The cache then grows with the text. Try 4; 0 turns it off.",
        min=0,
        metavar="K",
        panel=_LONG_TEXTS,
    ),
]
Reread = Annotated[
    int | None,
    _option(
        "Rereading (retrieval): search the text before the last two attention blocks, and show the model up to N "
        "tokens of the passages that match the question. N may be at most one block, and is usually 512. "
        "0 turns it off.",
        min=0,
        metavar="N",
        panel=_LONG_TEXTS,
    ),
]
BlockSize = Annotated[
    int | None,
    _option(
        "The size of an attention block, in tokens. Each token attends to its own block and the previous one, so "
        "smaller blocks are faster but see less. By default the model's own.",
        min=1,
        metavar="N",
        panel=_LONG_TEXTS,
    ),
]
Embeddings = Annotated[
    str | None,
    _option(
        "The folder or Hub name of a sentence-transformers model. Rereading then finds passages by meaning as well as "
        "by their words.",
        metavar="MODEL",
        panel=_LONG_TEXTS,
    ),
]
RerankerName = Annotated[
    str | None,
    _option(
        "The folder or Hub name of a cross-encoder, which reranks the passages that rereading finds.",
        metavar="MODEL",
        panel=_LONG_TEXTS,
    ),
]
Device = Annotated[
    str | None, _option("The device to run on, such as cpu or cuda:1. By default a GPU, if there is one.")
]
Model = Annotated[str, Argument(help=f"The model's folder, or its name on the Hub. {_DEMO}")]
Temperature = Annotated[
    float | None,
    _option(
        "The sampling temperature; 0 is greedy decoding. By default the model's generation config decides.",
        min=0,
        panel=_SAMPLING,
    ),
]
TopK = Annotated[
    int | None, _option("Sample only from this many of the likeliest tokens; 0 sets no limit.", min=0, panel=_SAMPLING)
]
TopP = Annotated[
    float | None,
    _option("Sample only from the likeliest tokens whose probabilities add up to this.", min=0, max=1, panel=_SAMPLING),
]
Penalty = Annotated[
    float | None,
    _option("Values above 1 make tokens that have already appeared less likely.", min=0.01, panel=_SAMPLING),
]
Seed = Annotated[
    int | None, _option("The random seed, which makes sampling repeatable.", min=0, max=2**32 - 1, panel=_SAMPLING)
]
_DTYPE = (
    "The dtype to run in: float32, bfloat16 or float16. By default a GPU uses the checkpoint's dtype, and a CPU "
    "computes in float32, also from 16-bit weights."
)
Dtype = Annotated[str | None, _option(_DTYPE)]
GenerationDtype = Annotated[
    str | None,
    _option(
        f"{_DTYPE} A CPU with AMX or AVX-512 BF16 prefills a bfloat16 checkpoint in bfloat16, unless you give float32."
    ),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"xpos-hf {version('xpos-hf')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _command(name: str, more_help: str = "") -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Register a function as the command `name`. Its help is the function's docstring, followed by `more_help`."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        @wraps(function)
        def run(**options: Any) -> None:
            from xpos_hf.cli.reporting import start_messages

            start_messages()
            function(**options)

        return app.command(name, help=f"{inspect.getdoc(function) or ''}\n\n{more_help}".strip())(run)

    return register


@_command("demo")
def demo(output: Output = Path("xpos-demo"), overwrite: Overwrite = False) -> None:
    """Train and test a tiny model from scratch, with no download and no GPU.

    The model is trained on the source code of Python's standard library. The
    command then measures its perplexity at several lengths, continues a long
    prompt, and asks it to recall a password from the start of a prompt.

    To try a model that is already trained, run instead:

      xpos-hf generate demo --prompt "It was late in the evening when"
    """
    from xpos_hf.cli.demo import run_demo

    run_demo(output, overwrite)


@_command("prepare", _RECIPES)
def prepare(
    recipe: Recipe,
    output: Annotated[
        Path,
        _option("The folder to write to: a new or empty one, or one with an unfinished preparation.", "--output", "-o"),
    ],
    data: Sources = None,
    settings: Settings = None,
    start_from: Annotated[
        str | None, _option("The checkpoint that the training run will start from.", "--from")
    ] = None,
    tokenizer: Tokenizer = None,
    jobs: Annotated[
        int | None, _option("The number of worker processes. By default one for each CPU core.", min=1, max=1024)
    ] = None,
    overwrite: Annotated[
        bool,
        _option("Replace data in the output folder that was prepared from other files or settings.", "--overwrite"),
    ] = False,
    text_column: TextColumn = None,
    split: Split = None,
    config: Config = None,
    separator: Separator = None,
    encoding: Encoding = None,
    streaming: Annotated[
        bool, _option("Read a Hub dataset over the network, without storing its files.", "--streaming", panel=_READING)
    ] = False,
    keep_special_tokens: KeepSpecialTokens = False,
    max_left_out: MaxLeftOut = None,
) -> None:
    """Tokenize a large dataset and pack it into training sequences ahead of time.

    This step is optional. Give it the recipe and data that you would give to
    train, and then give its output folder to train as --data. Run the same
    command again to resume after an interruption, or on several machines with
    a shared folder to divide the work.
    """
    from xpos_hf import training
    from xpos_hf.cli.options import reading_options, recipe_with

    reading = reading_options(len(data or ()), text_column, split, config, separator, encoding)
    reading |= _given(tokenizer=tokenizer, streaming=streaming or None, keep_special_tokens=keep_special_tokens or None)
    reading |= _given(max_left_out=max_left_out)
    chosen = recipe_with(recipe, settings, reading, _given(start_from=start_from))
    training.prepare(chosen, data, output, jobs=jobs, overwrite=overwrite)


@_command("train", _RECIPES)
def train(
    recipe: Recipe,
    output: Annotated[
        Path, _option("The folder to write to: a new or empty one, or the folder of a run to resume.", "--output", "-o")
    ],
    data: Sources = None,
    settings: Settings = None,
    start_from: Annotated[
        str | None, _option("The folder or Hub name of an xPos checkpoint to fine-tune.", "--from")
    ] = None,
    tokenizer: Tokenizer = None,
    overwrite: Overwrite = False,
    dry_run: Annotated[
        bool, _option("Show the training plan, an example sequence and the estimated time, and then stop.", "--dry-run")
    ] = False,
    continue_run: Annotated[
        bool,
        _option(
            "Continue a run from a checkpoint with changed settings, such as the learning rate or the number of steps. "
            "Resuming an unchanged run does not need this.",
            "--continue",
            panel=_CONTINUING,
        ),
    ] = False,
    checkpoint: Annotated[
        str | None,
        _option(
            "The checkpoint to continue from: a step number, or the path of any run's checkpoint. By default the last.",
            panel=_CONTINUING,
        ),
    ] = None,
    skip_batches: Annotated[
        int,
        _option(
            "Skip the data of the next N steps, for example after a loss spike.", min=0, metavar="N", panel=_CONTINUING
        ),
    ] = 0,
    text_column: TextColumn = None,
    split: Split = None,
    config: Config = None,
    separator: Separator = None,
    encoding: Encoding = None,
    streaming: Annotated[
        bool, _option("Tokenize during training, instead of caching the tokens on disk.", "--streaming", panel=_READING)
    ] = False,
    keep_special_tokens: KeepSpecialTokens = False,
    max_left_out: MaxLeftOut = None,
    device: Annotated[
        str | None, _option("The type of device to train on, such as cpu or cuda. By default a GPU, if there is one.")
    ] = None,
    dtype: Annotated[
        str | None,
        _option(
            "The precision to compute in: float32, or bfloat16 or float16 for mixed precision. By default mixed "
            "precision on a GPU and on a CPU with AMX or AVX-512 BF16, and float32 on other CPUs."
        ),
    ] = None,
) -> None:
    """Train a new model, or fine-tune one, on your text or chats.

    A recipe is a YAML file of model, data and training settings. If a run is
    interrupted, run the same command again to resume it. For example:

      xpos-hf train tiny --data my-texts --output my-model
    """
    from xpos_hf import training
    from xpos_hf.cli.options import reading_options, recipe_with, training_overrides

    reading = reading_options(len(data or ()), text_column, split, config, separator, encoding)
    reading |= _given(tokenizer=tokenizer, streaming=streaming or None, keep_special_tokens=keep_special_tokens or None)
    reading |= _given(max_left_out=max_left_out)
    chosen = recipe_with(recipe, settings, reading, _given(start_from=start_from) | training_overrides(device, dtype))
    change: dict[str, Any] = {"continue_run": continue_run, "checkpoint": checkpoint, "skip_batches": skip_batches}
    training.train(chosen, data, output, overwrite=overwrite, dry_run=dry_run, **change)


@_command("eval")
def evaluate(
    models: Annotated[list[str], Argument(help=f"Folders or Hub names of causal language models. {_DEMO}")],
    data: Annotated[
        list[str],
        _option(
            f"The text to evaluate on: {_SOURCE} Its validation or test split is used, if it has one.",
            "--data",
            show_default=False,
        ),
    ],
    output: Output,
    lengths: Annotated[
        str | None,
        _option(
            "The sequence lengths to measure at, in tokens, such as 256,512. By default from a quarter of the first "
            "model's training length to four times it, and at most 8,192."
        ),
    ] = None,
    distances: Annotated[
        str | None,
        _option("The distances to measure recall at, in tokens, such as 64,1024. By default powers of two."),
    ] = None,
    masks: Annotated[
        str | None,
        _option(
            "The attention masks to evaluate an xPos model with: 'blockwise', 'full' or a block size in tokens. "
            "Give several to compare them, as in blockwise,full,64. By default the model's own.",
            "--mask",
        ),
    ] = None,
    lookback: Annotated[
        str | None,
        _option(
            "Evaluate with look-back: each attention head also attends to the K best-matching keys from before its "
            "two blocks. Give several values to compare them, as in 0,4.",
            metavar="K",
        ),
    ] = None,
    reread: Annotated[
        str | None,
        _option(
            "Evaluate with rereading: the model is shown up to N tokens of the earlier passages that match each "
            "question. This affects only the retrieval measure. Give several values to compare them, as in 0,512.",
            metavar="N",
        ),
    ] = None,
    measures: Annotated[
        str, _option("The measures to compute, from the list above, separated by commas.")
    ] = "perplexity,resolution,recall",
    targets: Annotated[
        int | None,
        _option(
            "The number of tokens to score at the start of each document. Shorter documents are skipped. By default "
            "the longest of the lengths.",
            min=1,
        ),
    ] = None,
    max_documents: Annotated[int, _option("The maximum number of documents to score.", min=1)] = 32,
    update_card: Annotated[
        bool, _option("Also add the results to the model card (README.md) in each model's folder.", "--update-card")
    ] = False,
    text_column: TextColumn = None,
    split: Split = None,
    config: Config = None,
    separator: Separator = None,
    encoding: Encoding = None,
    max_left_out: MaxLeftOut = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Measure how well one or more models handle long texts.

    The command prints tables, and writes results.json and plots to the output
    folder. The measures are:

      perplexity  perplexity of the same tokens at each sequence length
      resolution  how steadily attention scores fall with distance
      recall      how much a passage's loss falls if it was seen before
      retrieval   finding pass keys and passages planted in a long text
      documents   perplexity of whole documents
    """
    from xpos_hf import evaluation
    from xpos_hf.cli.options import numbers, only_source, reading_options, words
    from xpos_hf.errors import InputError
    from xpos_hf.evaluation.report import tables
    from xpos_hf.support.terminal import console, print_table, printable

    resolved = [_resolve_model(name) for name in models]
    if update_card and resolved != models:
        raise InputError("--update-card cannot change the demo model, which is part of the installed package.")
    results = evaluation.evaluate(
        resolved,
        only_source(data),
        output,
        lengths=numbers("--lengths", lengths),
        distances=numbers("--distances", distances),
        masks=words(masks) if masks else None,
        lookback=numbers("--lookback", lookback),
        reread=numbers("--reread", reread),
        measures=words(measures),
        targets=targets,
        max_documents=max_documents,
        update_card=update_card,
        device=device,
        dtype=dtype,
        **reading_options(1, text_column, split, config, separator, encoding),
        **_given(max_left_out=max_left_out),
    )
    for table in tables(results):
        print_table(*table)
    console.print(printable(f"The results are in {output}."))


@_command("generate")
def generate(
    model: Model,
    prompt: Annotated[str | None, _option("The text to continue. Give either this or --prompt-file.")] = None,
    prompt_file: Annotated[
        Path | None,
        _option(
            "A file that holds the prompt: text of up to 20 MB, PDF, Word, EPUB or HTML. Give - for standard input."
        ),
    ] = None,
    max_new_tokens: Annotated[int, _option("The maximum number of tokens to generate.", min=1)] = 200,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: Penalty = None,
    seed: Seed = None,
    encoding: Annotated[str, _option("The text encoding of the prompt file.")] = "utf-8",
    prompt_blocks: Annotated[
        int | None,
        _option(
            "Read only the last N attention blocks of the prompt. This is faster, but can change the output. Try 8.",
            min=2,
            metavar="N",
            panel=_LONG_TEXTS,
        ),
    ] = None,
    block_size: BlockSize = None,
    lookback: Lookback = None,
    reread: Reread = None,
    device: Device = None,
    dtype: GenerationDtype = None,
) -> None:
    """Continue a prompt of any length, and stream the new text to standard output."""
    from xpos_hf.cli.completion import choose_prompt, stream_completion
    from xpos_hf.support.loading import load_for_generation, load_tokenizer

    model = _resolve_model(model)
    text = choose_prompt(prompt, prompt_file, encoding)
    options = _sampling(max_new_tokens, temperature, top_k, top_p, repetition_penalty)
    overrides = _recall(block_size, lookback, reread) | _given(prompt_blocks=prompt_blocks)
    loaded = load_for_generation(model, device=device, dtype=dtype, **overrides)
    stream_completion(loaded, load_tokenizer(model), text, seed, **options)


@_command("chat")
def chat(
    model: Model,
    more_files: Annotated[
        list[Path] | None, Argument(metavar="[FILE]...", help="Files or folders to ask about, as with --file.")
    ] = None,
    system: Annotated[
        str | None, _option("A system prompt. The model keeps attending to it however long the chat grows.")
    ] = None,
    files: Annotated[
        list[Path] | None,
        _option("A text, PDF, Word, EPUB or HTML file to ask about, or a folder of them. May be repeated.", "--file"),
    ] = None,
    encoding: Annotated[str, _option("The text encoding of the files.")] = "utf-8",
    embeddings: Embeddings = None,
    reranker: RerankerName = None,
    max_new_tokens: Annotated[int, _option("The maximum number of tokens in each reply.", min=1)] = 512,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: Penalty = None,
    seed: Seed = None,
    block_size: BlockSize = None,
    lookback: Lookback = None,
    reread: Reread = None,
    device: Device = None,
    dtype: GenerationDtype = None,
) -> None:
    """Chat with a model, optionally about your files, with no limit on the chat's length.

    Each line that you type, or pipe to standard input, is one message. Type
    /help in the chat to list its commands. A model without a chat template,
    such as the demo model, continues your text instead of answering it.
    """
    from transformers import set_seed

    from xpos_hf.chat.files import require_existing
    from xpos_hf.cli.chatting import ChatLoop
    from xpos_hf.support.loading import load_for_generation, load_tokenizer

    options = _sampling(max_new_tokens, temperature, top_k, top_p, repetition_penalty)
    require_existing(files := [*(files or ()), *(more_files or ())])
    model = _resolve_model(model)
    loaded = load_for_generation(model, device=device, dtype=dtype, **_recall(block_size, lookback, reread))
    options |= _given(embeddings=embeddings, reranker=reranker, reread_tokens=reread)
    if seed is not None:
        set_seed(seed)
    ChatLoop(loaded, load_tokenizer(model), system, options, files, encoding).run()


@_command("serve")
def serve(
    model: Model,
    host: Annotated[
        str,
        _option(
            "The address to listen on. If other machines can reach it, clients need an API key, which is generated "
            "and printed unless you give --api-key."
        ),
    ] = "127.0.0.1",
    port: Annotated[int, _option("The port to listen on; 0 picks a free one.", min=0, max=65535)] = 8000,
    max_tokens: Annotated[
        int | None,
        _option(
            "The maximum number of tokens in a prompt, and in a reply. By default 1,048,576, or 131,072 for a model "
            "whose cache grows with the text (one with global layers, look-back or full attention).",
            min=1,
        ),
    ] = None,
    users: Annotated[
        int, _option("The maximum number of requests to process at once. Further requests wait.", min=1)
    ] = 16,
    api_key: Annotated[
        str | None, _option("An API key that clients must send as a bearer token.", envvar="XPOS_API_KEY")
    ] = None,
    cache_mib: Annotated[
        int,
        _option(
            "The memory, in MiB, for the key-value caches of earlier requests, which speed up requests that extend "
            "them; 0 keeps none.",
            min=0,
        ),
    ] = 1024,
    embeddings: Embeddings = None,
    reranker: RerankerName = None,
    block_size: BlockSize = None,
    lookback: Lookback = None,
    reread: Reread = None,
    device: Device = None,
    dtype: GenerationDtype = None,
) -> None:
    """Serve a model over HTTP with an OpenAI-compatible API.

    The server offers /v1/chat/completions, /v1/completions and /v1/responses.
    Clients name the model as you do on this command line. The model keeps
    attending to each request's system prompt however long the chat grows.
    """
    from xpos_hf.serve.server import serve

    loading = _recall(block_size, lookback, reread) | {"device": device, "dtype": dtype}
    source = _resolve_model(model)
    serve(source, host, port, max_tokens, users, embeddings, reranker, api_key, cache_mib, served_name=model, **loading)


@_command("convert")
def convert(
    model: Annotated[str, Argument(help="The folder or Hub name of a Llama, Mistral, Qwen2, Qwen3 or Phi-3 model.")],
    output: Output,
    block_size: Annotated[
        int | None,
        _option(
            "The size of an attention block, in tokens. Each token attends to its own block and the previous one, so "
            "smaller blocks are faster but see less. By default half the model's context length."
        ),
    ] = None,
    sinks: Annotated[
        int | None,
        _option(
            "The number of attention sinks: tokens at the start of the text that every later token attends to. "
            "Pretrained models fail on long texts without them. By default 4."
        ),
    ] = None,
    scale_base: Annotated[
        float | None,
        _option(
            "The scale of xPos's decay, in tokens; a larger value decays more slowly. Giving it turns on --decay. "
            "By default the block size."
        ),
    ] = None,
    decay: Annotated[
        bool | None,
        _option(
            "Apply xPos's decay, which weakens attention with distance. This costs recall until you fine-tune the "
            "model (see the recipe tune-decay), so it is off by default."
        ),
    ] = None,
    lookback: Lookback = None,
    reread: Reread = None,
    dtype: Annotated[
        str | None, _option("The dtype of the saved weights: float32, bfloat16 or float16. By default the original's.")
    ] = None,
    overwrite: Annotated[bool, _option("Replace an earlier conversion in the output folder.", "--overwrite")] = False,
) -> None:
    """Convert a pretrained Llama-style model to blockwise attention, so that it runs at any length.

    No training is needed. With the default options, the converted model gives
    the original's output within the original's context length. For longer
    prompts it uses rereading (see --reread).
    """
    from huggingface_hub.utils import enable_progress_bars

    from xpos_hf.convert import convert
    from xpos_hf.convert.conversion import describe_trade, span_of
    from xpos_hf.support.loading import load_config
    from xpos_hf.support.terminal import console, printable

    if console.is_terminal and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        enable_progress_bars()
    options = _given(block_size=block_size, num_sink_tokens=sinks, scale_base=scale_base)
    options |= _given(lookback_keys=lookback, reread_tokens=reread)
    config = convert(model, output, decay=decay, dtype=dtype, overwrite=overwrite, **options)
    console.print(printable(f"Saved the model in {output}.\n{describe_trade(config, span_of(load_config(model)))}"))


@_command("check")
def check(
    model: Annotated[
        str | None,
        Argument(
            help="The folder or Hub name of an xPos model whose attention settings should be checked. Only its "
            f"config is read. {_DEMO}"
        ),
    ] = None,
    device: Device = None,
) -> None:
    """Check that attention gives correct results on this machine, and measure its speed.

    The command runs small random models on the device, compares the results
    with float64 on the CPU, and times them beside a Llama of the same shape.
    It prints a Markdown report that you can paste into a bug report, and exits
    with status 1 if a result is wrong.
    """
    from xpos_hf.check.checking import check

    if not check(model and _resolve_model(model), device, print):
        raise typer.Exit(1)


@_command("push")
def push(
    folder: Annotated[Path, Argument(help="The folder of a saved xPos model.")],
    repo_id: Annotated[
        str, Argument(help="The Hub repository, such as your-name/your-model. It is created if needed.")
    ],
    private: Annotated[bool, _option("Refuse to upload if the repository exists and is public.", "--private")] = False,
    public: Annotated[bool, _option("Make a new repository public. By default it is private.", "--public")] = False,
    revision: Annotated[str | None, _option("The branch to push to. It is created if needed.")] = None,
) -> None:
    """Upload a model's weights, code, tokenizer and model card to the Hugging Face Hub.

    Log in first with `hf auth login`, or set HF_TOKEN.
    """
    from xpos_hf.errors import InputError
    from xpos_hf.hub import push

    if private and public:
        raise InputError("Give only one of --private and --public.")
    print(push(folder, repo_id, private=False if public else private or None, revision=revision))


def main() -> None:
    """Run the `xpos-hf` command with the arguments in `sys.argv`, and exit with its status.

    Bad input is reported in one line on standard error, without a traceback.

    Example:
        >>> import sys
        >>> from xpos_hf.cli import main
        >>> sys.argv = ["xpos-hf", "generate", "demo", "--prompt", "It was late"]  # doctest: +SKIP
        >>> main()  # doctest: +SKIP
    """
    try:
        app(prog_name="xpos-hf")
    except ImportError as error:  # For example, Transformers is too old for the package to be imported.
        sys.exit(f"Error: {error}")
    except (ValueError, OSError) as error:
        from xpos_hf.cli.reporting import exit_with

        exit_with(error)


def _resolve_model(name: str) -> str:
    """Return the bundled model's folder for the name `demo`, unless a local file or folder has that name."""
    from xpos_hf import DEMO_MODEL

    return DEMO_MODEL if name == "demo" and not os.path.lexists(name) else name


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _recall(block_size: int | None, lookback: int | None, reread: int | None) -> dict[str, Any]:
    return _given(attention_block_size=block_size, lookback_keys=lookback, reread_tokens=reread)


def _sampling(
    max_new_tokens: int, temperature: float | None, top_k: int | None, top_p: float | None, penalty: float | None
) -> dict[str, Any]:
    sampling = {} if temperature == 0 else _given(temperature=temperature, top_k=top_k, top_p=top_p)
    switch = {"do_sample": bool(sampling)} if sampling or temperature == 0 else {}
    return _given(max_new_tokens=max_new_tokens, repetition_penalty=penalty) | sampling | switch
