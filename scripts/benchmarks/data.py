"""The benchmark's sections on preparing data, and on resuming in it."""

import multiprocessing
import os
import resource
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from xpos_hf.data import Corpus, train_tokenizer
from xpos_hf.data.packing.sizes import leading
from xpos_hf.support.loading import load_tokenizer
from xpos_hf.support.terminal import console
from xpos_hf.training import load_recipe, prepare, train
from xpos_hf.training.trainer import RecipeTrainer

from ..measuring import now, seconds, take_turns, workers
from .racing import Bench, Rows


def preparing(bench: Bench) -> Rows:
    """`prepare` with the recipe `small` and a given tokenizer"""
    sizes = [20_000_000, 200_000_000] if bench.shrink == 1 else [50_000, 500_000]
    with _texts(bench, sizes, vocab_size=50_304) as folder:
        little, much = (folder / f"{size}.parquet" for size in sizes)
        stock = _alone(_encode_batch, much)
        small, one, two = (_alone(_prepare, *case) for case in ((little, 1), (much, 1), (much, 2)))
    speeds = [f"{sizes[1] / 1e6 / time:.2f} MB/s" for time in (stock, one["seconds"], two["seconds"])]
    yield "One core, against encode_batch", speeds[1], speeds[0], f"{stock / one['seconds']:.2f}× speed"
    yield "Two cores, against one", speeds[2], speeds[1], f"{one['seconds'] / two['seconds']:.2f}× speed"
    title = f"{sizes[1] / 1e6:g} MB, against {sizes[0] / 1e6:g} MB"
    ratio = one["MiB"] / small["MiB"]
    yield title, f"{one['MiB']:,.0f} MiB", f"{small['MiB']:,.0f} MiB", f"{ratio:.2f}× memory"
    each = one["bytes"] / one["tokens"]
    yield "Disk, against the cache of a run", f"{each:.2f} bytes a token", "8", f"{each / 8:.2f}× size"


def resuming(bench: Bench) -> Rows:
    """From the call of `train` to the first step, when resuming late against early"""
    steps, size = ((30, 3000), 100_000_000) if bench.shrink == 1 else ((2, 4), 50_000)
    # The late step is about three quarters of the way through one file.
    settings: dict[str, Any] = {"training.tokens_per_step": 8192, "training.per_device_train_batch_size": 32}
    settings |= {"training.max_steps": steps[1] + 9, "training.save_steps": steps[0], "training.eval_strategy": "no"}
    with _texts(bench, [size], vocab_size=2048) as folder:
        recipe = partial(load_recipe, "tiny")
        settings["data.tokenizer"] = folder / "tokenizer"
        text = folder / f"{size}.parquet"
        prepare(recipe(settings), text, folder / "prepared")
        for name, source in {"Streamed": text, "Prepared": folder / "prepared"}.items():
            run = partial(_until_step, recipe(settings | {"data.streaming": source == text}), source)
            for step in steps:
                run(folder / name, step)
                shutil.copytree(folder / name, folder / f"{name}-{step}")
            times = take_turns({step: partial(run, folder / f"{name}-{step}", step) for step in steps}, 3)
            early, late = times.values()
            title = f"{name}: step {steps[1]:,}, against {steps[0]}"
            yield title, f"{late:.2f} s", f"{early:.2f} s", f"{late / early:.2f}× time"


@contextmanager
def _texts(bench: Bench, sizes: list[int], vocab_size: int) -> Iterator[Path]:
    """A folder with a tokenizer, and a file for each size that has so many characters, in documents of 16,000."""
    corpus = Corpus.open(bench.data or f"{sysconfig.get_path('stdlib')}/[a-r]*.py")
    with tempfile.TemporaryDirectory() as name:
        train_tokenizer(corpus, vocab_size, max_characters=sizes[0] // 2).save_pretrained(Path(name, "tokenizer"))
        for size in sizes:
            texts = [part["text"] for part in leading(chain.from_iterable(repeat(corpus)), size)]
            pq.write_table(pa.table({"text": texts}), Path(name, f"{size}.parquet"), row_group_size=1000)
        yield Path(name)


def _alone(function: Any, *arguments: Any) -> Any:
    with workers(1) as process:
        return process.submit(function, *arguments).result()


def _encode_batch(file: Path) -> float:
    """On text that is in memory already. Nothing is done with the tokens."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    backend = load_tokenizer(file.parent / "tokenizer").backend_tokenizer
    texts = pq.read_table(file)["text"].to_pylist()
    return sum(seconds(partial(backend.encode_batch, texts[at : at + 16])) for at in range(0, len(texts), 16))


def _prepare(file: Path, jobs: int) -> dict[str, float]:
    """The memory is that of the largest process."""
    multiprocessing.set_start_method(None, force=True)  # That of a user's program, and not of this spawned one.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    recipe = load_recipe("small", {"data.tokenizer": file.parent / "tokenizer"})
    start = now()
    totals = prepare(recipe, file, file.with_suffix(f".{jobs}"), jobs=jobs)
    own = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return totals | {
        "seconds": now() - start,
        "MiB": max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 1024,
    }


def _until_step(recipe: Any, source: Path, folder: Path, steps: int) -> float:
    """The seconds until the step after so many is about to be taken. Steps after the first only draw their rows."""
    times = [now()]
    stock = RecipeTrainer.training_step

    def training_step(self: Any, *arguments: Any) -> Any:
        if self.state.global_step == steps:
            times.append(now())
            raise KeyboardInterrupt
        return torch.zeros(()) if self.state.global_step else stock(self, *arguments)

    with (
        mock.patch.object(RecipeTrainer, "training_step", training_step),
        suppress(KeyboardInterrupt),
        console.capture(),
    ):
        train(recipe, source, folder)
    return times[1] - times[0]
