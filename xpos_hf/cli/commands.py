"""The `xpos-hf` command's arguments.

Each command imports its workflow only when it runs, and by its full name. So this file also runs without the package
imported, and help and a mistyped option are answered at once.
"""

import os
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Language models with xPos position embeddings and blockwise causal attention.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)

_READING = "Reading the data"
_CONTINUING = "Changing a run on its way"
Output = Annotated[Path, Option("--output", "-o", help="A new or empty folder.", show_default=False)]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a finished run, or another recipe's.")]
_SOURCE = "A file, a folder, a glob or a Hub dataset."
_SOURCES = f"{_SOURCE} Repeat it to mix several, each with its own options: --data 'A,text_column=body,weight=3'."
_RECIPES = (
    "tiny, tiny-mixed, mini, mini-long, demo-model, small, small-long, medium, tune, tune-lora, tune-decay, or a YAML "
    "file."
)
Recipe = Annotated[str, Argument(help=_RECIPES)]
Sources = Annotated[list[str] | None, Option("--data", help=_SOURCES)]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override the recipe.")]
Tokenizer = Annotated[str | None, Option(help="A folder or Hub name. By default one is trained.")]
KeepSpecialTokens = Annotated[
    bool,
    Option(
        "--keep-special-tokens", help="Read text that spells a special token as that token.", rich_help_panel=_READING
    ),
]
MaxLeftOut = Annotated[
    float | None,
    Option(min=0, max=1, help="The share of the text that may be left out. By default 0.01.", rich_help_panel=_READING),
]
TextColumn = Annotated[list[str] | None, Option(help="The column that holds the text.", rich_help_panel=_READING)]
Split = Annotated[list[str] | None, Option(help="The split to read, or all.", rich_help_panel=_READING)]
Config = Annotated[list[str] | None, Option(help="The configuration of a Hub dataset.", rich_help_panel=_READING)]
Encoding = Annotated[list[str] | None, Option(help="The files' encoding, if not UTF-8.", rich_help_panel=_READING)]
Separator = Annotated[
    list[str] | None,
    Option(help=r"Text between the documents in a text file; \n is a line break.", rich_help_panel=_READING),
]
Lookback = Annotated[
    int | None,
    Option(min=0, metavar="K", help="Recall text beyond two blocks, with a cache that grows. Try 4; 0 is off."),
]
Reread = Annotated[
    int | None,
    Option(min=0, metavar="N", help="Read N tokens of the far passages that match. Usually 512; 0 is off."),
]
BlockSize = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Two blocks are read in full. Smaller ones than the model's own are faster."),
]
Embeddings = Annotated[
    str | None, Option(metavar="MODEL", help="A sentence-transformers model, so that rereading also finds by meaning.")
]
RerankerName = Annotated[str | None, Option(metavar="MODEL", help="A cross-encoder, which orders what is found.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. By default a GPU, if there is one.")]
_DEMO = "The name 'demo' means the small model that comes with xpos-hf, unless a file or folder has that name."
Model = Annotated[str, Argument(help=f"The model's folder, or its name on the Hub. {_DEMO}")]
Temperature = Annotated[float | None, Option(min=0, help="0 is greedy. By default as the model says.")]
TopK = Annotated[int | None, Option(min=0, help="Sample from this many tokens; 0 is all.")]
TopP = Annotated[float | None, Option(min=0, max=1, help="Sample from this much probability.")]
Penalty = Annotated[float | None, Option(min=0.01, help="Above 1 discourages repeats.")]
Seed = Annotated[int | None, Option(min=0, max=2**32 - 1, help="Makes sampling repeatable.")]
Dtype = Annotated[
    str | None, Option(help="float32, bfloat16 or float16. By default a CPU computes in float32, from 16-bit weights.")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"xpos-hf {version('xpos-hf')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _command(name: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(function: Callable[..., None]) -> Callable[..., None]:
        @wraps(function)
        def run(**options: Any) -> None:
            from xpos_hf.cli.reporting import start_messages

            start_messages()
            function(**options)

        return app.command(name)(run)

    return register


@_command("demo")
def demo(output: Output = Path("xpos-demo"), overwrite: Overwrite = False) -> None:
    """Train a tiny model on Python's own source, run it at 16 times its training length, and ask it to recall."""
    from xpos_hf.cli.demo import run_demo

    run_demo(output, overwrite)


@_command("prepare")
def prepare(
    recipe: Recipe,
    output: Annotated[Path, Option("--output", "-o", help="A new or empty folder, or one to go on with.")],
    data: Sources = None,
    settings: Settings = None,
    start_from: Annotated[str | None, Option("--from", help="The checkpoint that the run will start from.")] = None,
    tokenizer: Tokenizer = None,
    jobs: Annotated[int | None, Option(min=1, max=1024, help="Processes. By default one for each core.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace other prepared data.")] = False,
    text_column: TextColumn = None,
    split: Split = None,
    config: Config = None,
    separator: Separator = None,
    encoding: Encoding = None,
    streaming: Annotated[bool, Option("--streaming", help="Keep no Hub files.", rich_help_panel=_READING)] = False,
    keep_special_tokens: KeepSpecialTokens = False,
    max_left_out: MaxLeftOut = None,
) -> None:
    """Tokenize and pack ahead of a run. The same command goes on after a kill, or helps from another machine."""
    from xpos_hf import training
    from xpos_hf.cli.options import reading_options, recipe_with

    reading = reading_options(len(data or ()), text_column, split, config, separator, encoding)
    reading |= _given(tokenizer=tokenizer, streaming=streaming or None, keep_special_tokens=keep_special_tokens or None)
    reading |= _given(max_left_out=max_left_out)
    chosen = recipe_with(recipe, settings, reading, _given(start_from=start_from))
    training.prepare(chosen, data, output, jobs=jobs, overwrite=overwrite)


@_command("train")
def train(
    recipe: Recipe,
    output: Annotated[Path, Option("--output", "-o", help="A new or empty folder, or that of a run to resume.")],
    data: Sources = None,
    settings: Settings = None,
    start_from: Annotated[str | None, Option("--from", help="An xPos checkpoint to start from.")] = None,
    tokenizer: Tokenizer = None,
    overwrite: Overwrite = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan, a packed row and the time, and stop.")] = False,
    continue_run: Annotated[
        bool, Option("--continue", help="Go on, with another learning rate or length.", rich_help_panel=_CONTINUING)
    ] = False,
    checkpoint: Annotated[
        str | None, Option(help="A step, or any run's checkpoint. By default the last.", rich_help_panel=_CONTINUING)
    ] = None,
    skip_batches: Annotated[
        int, Option(min=0, metavar="N", help="Leave out the data of N steps.", rich_help_panel=_CONTINUING)
    ] = 0,
    text_column: TextColumn = None,
    split: Split = None,
    config: Config = None,
    separator: Separator = None,
    encoding: Encoding = None,
    streaming: Annotated[
        bool, Option("--streaming", help="Write no tokens to disk.", rich_help_panel=_READING)
    ] = False,
    keep_special_tokens: KeepSpecialTokens = False,
    max_left_out: MaxLeftOut = None,
    device: Annotated[str | None, Option(help="cpu, or the kind of GPU. By default a GPU, if there is one.")] = None,
    dtype: Annotated[str | None, Option(help="The arithmetic's: float32, bfloat16 or float16.")] = None,
) -> None:
    """Train a model from a recipe. The same command resumes a run that was stopped."""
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
    data: Annotated[list[str], Option("--data", help=_SOURCE, show_default=False)],
    output: Output,
    lengths: Annotated[
        str | None, Option(help="Such as 256,512. By default ¼ to 4 training lengths, up to 8,192.")
    ] = None,
    distances: Annotated[str | None, Option(help="For recall. By default powers of two.")] = None,
    masks: Annotated[str | None, Option("--mask", help="blockwise, full or a block size; or several.")] = None,
    lookback: Annotated[str | None, Option(metavar="K", help="Look-back keys, such as 4; or several: 0,4.")] = None,
    reread: Annotated[str | None, Option(metavar="N", help="For retrieval: tokens to reread, such as 0,512.")] = None,
    measures: Annotated[str, Option(help="There are also retrieval and documents.")] = "perplexity,resolution,recall",
    targets: Annotated[int | None, Option(min=1, help="Tokens scored per document; by default the top length.")] = None,
    max_documents: Annotated[int, Option(min=1, help="How many documents to score.")] = 32,
    update_card: Annotated[bool, Option("--update-card", help="Add the results to each model's card.")] = False,
    text_column: TextColumn = None,
    split: Split = None,
    config: Config = None,
    separator: Separator = None,
    encoding: Encoding = None,
    max_left_out: MaxLeftOut = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Measure perplexity by length, attention resolution, recall by distance, and retrieval."""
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
    prompt: Annotated[str | None, Option(help="The text to continue.")] = None,
    prompt_file: Annotated[Path | None, Option(help="A file of up to 20 MB; - is standard input.")] = None,
    max_new_tokens: Annotated[int, Option(min=1)] = 200,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: Penalty = None,
    seed: Seed = None,
    encoding: Annotated[str, Option(help="That of the prompt file.")] = "utf-8",
    prompt_blocks: Annotated[
        int | None, Option(min=2, metavar="N", help="Use only the prompt's last N blocks: faster, not exact. Try 8.")
    ] = None,
    block_size: BlockSize = None,
    lookback: Lookback = None,
    reread: Reread = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Continue a prompt of any length, on standard output."""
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
    more_files: Annotated[list[Path] | None, Argument(metavar="[FILE]...", help="As --file.")] = None,
    system: Annotated[str | None, Option(help="A system prompt, which stays visible however long you talk.")] = None,
    files: Annotated[
        list[Path] | None,
        Option("--file", help="A text, PDF, Word, EPUB or HTML file to ask about, or a folder. It may be repeated."),
    ] = None,
    encoding: Annotated[str, Option(help="That of the files.")] = "utf-8",
    embeddings: Embeddings = None,
    reranker: RerankerName = None,
    max_new_tokens: Annotated[int, Option(min=1, help="In each reply.")] = 512,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: Penalty = None,
    seed: Seed = None,
    block_size: BlockSize = None,
    lookback: Lookback = None,
    reread: Reread = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Talk to a model for as long as you like: a message a line, from a terminal or a pipe."""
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
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    max_tokens: Annotated[
        int | None,
        Option(min=1, help="In a prompt, and in a reply. By default 1,048,576, or 131,072 if all keys are kept."),
    ] = None,
    users: Annotated[int, Option(min=1, help="How many requests are batched. Others wait their turn.")] = 16,
    api_key: Annotated[str | None, Option(envvar="XPOS_API_KEY", help="The key that clients must send.")] = None,
    cache_mib: Annotated[int, Option(min=0, help="Memory for the caches of earlier requests; 0 keeps none.")] = 1024,
    embeddings: Embeddings = None,
    reranker: RerankerName = None,
    block_size: BlockSize = None,
    lookback: Lookback = None,
    reread: Reread = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Serve the model by OpenAI's protocol, with each request's system prompt pinned."""
    from xpos_hf.serve.server import serve

    loading = _recall(block_size, lookback, reread) | {"device": device, "dtype": dtype}
    source = _resolve_model(model)
    serve(source, host, port, max_tokens, users, embeddings, reranker, api_key, cache_mib, served_name=model, **loading)


@_command("convert")
def convert(
    model: Annotated[str, Argument(help="A Llama, Mistral, Qwen2, Qwen3 or Phi-3: a folder or a Hub name.")],
    output: Output,
    block_size: Annotated[int | None, Option(help="By default half the model's context. Less is faster.")] = None,
    sinks: Annotated[int | None, Option(help="Leading tokens that stay visible. By default 4.")] = None,
    scale_base: Annotated[float | None, Option(help="Apply the decay at this scale; larger is slower.")] = None,
    decay: Annotated[bool | None, Option(help="Apply xPos's decay, if you will tune the model.")] = None,
    lookback: Lookback = None,
    reread: Reread = None,
    dtype: Annotated[str | None, Option(help="float32, bfloat16 or float16. By default the source's.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier conversion.")] = False,
) -> None:
    """Give a pretrained RoPE model blockwise attention, so that it runs at any length."""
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
        str | None, Argument(help=f"A folder or a Hub name, whose kind of attention is checked. {_DEMO}")
    ] = None,
    device: Device = None,
) -> None:
    """Compare this machine's kernels with float64, time them beside Llama, and print a report."""
    from xpos_hf.check.checking import check

    if not check(model and _resolve_model(model), device, print):
        raise typer.Exit(1)


@_command("push")
def push(
    folder: Annotated[Path, Argument(help="A saved model.")],
    repo_id: Annotated[str, Argument(help="Such as your-name/your-model.")],
    private: Annotated[bool, Option("--private", help="Refuse a repository that is public already.")] = False,
    public: Annotated[bool, Option("--public", help="Make a new repository public. By default it is private.")] = False,
    revision: Annotated[str | None, Option(help="A branch, which is made if it is missing.")] = None,
) -> None:
    """Upload a model's weights, code, tokenizer and card to the Hub."""
    from xpos_hf.errors import InputError
    from xpos_hf.hub import push

    if private and public:
        raise InputError("Give only one of --private and --public.")
    print(push(folder, repo_id, private=False if public else private or None, revision=revision))


def main() -> None:
    try:
        app(prog_name="xpos-hf")
    except ImportError as error:  # Such as too old a Transformers, with which none of the package imports.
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
