"""The compiled graphs: files in the user's cache folder, which another process writes and this one loads.

A file's name is a hash of all that it depends on. It gets that name only once it is whole and has passed a check, so a
reader needs no lock, and a compiler that is killed leaves nothing that counts.
"""

import hashlib
import json
import logging
import os
import shutil
import subprocess
import sys
import time
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
import transformers
from torch import Tensor

from ...errors import first_line
from .graphs import Shape

logger = logging.getLogger(__name__)

# The numbers of tokens that graphs are compiled for. A step is filled up to the next.
SIZES = 1, 4, 8, 16

Compiled = Callable[[list[Tensor]], list[Tensor]]

_PACKAGE = Path(__file__).parents[2]
_SECONDS_BETWEEN_LOOKS = 1
_LOWEST_PRIORITY = 19

# A compiler that has failed is left alone for so long. The cause, such as a full disk, may then have gone.
_SECONDS_UNTIL_A_RETRY = 24 * 3600


def cache_folder() -> Path:
    """A relative path does not count, as the XDG specification says. It could lie in a checkpoint's folder."""
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "xpos-hf" / "compiled"


def file_of(shape: Shape, size: int, threads: int) -> Path:
    key = json.dumps([shape, size, threads, _environment()])
    return cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.pt2"


@cache
def _environment() -> list[str]:
    sources = sorted([*_PACKAGE.glob("model/*.py"), *_PACKAGE.glob("cpu/step/*.py")])
    code = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()
    libraries = [torch.__version__, str(torch.version.git_version), transformers.__version__, sys.version]
    processor = json.dumps(dict(torch.cpu.get_capabilities()), sort_keys=True)
    return [code, *libraries, processor, torch.backends.cpu.get_cpu_capability()]


def _compiler() -> str | None:
    """The one that Inductor would take. It is untried with Microsoft's."""
    name = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    return None if sys.platform == "win32" else shutil.which(name)


class Library:
    """The graphs for some shapes, which are a model's layers and then its head. It has the missing ones compiled."""

    def __init__(self, shapes: Sequence[Shape], waits: bool) -> None:
        self._shapes = shapes
        self._threads = torch.get_num_threads()
        self._files = {size: {x: file_of(x, size, self._threads) for x in dict.fromkeys(shapes)} for size in SIZES}
        self._log = file_of(shapes[0], 0, self._threads).with_suffix(".log")
        self._graphs: dict[int, list[Compiled]] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._load()
        if self._files:
            self._start_compiling(waits)
        if self._process and waits:
            self._process.wait()
            self._look()

    def serves(self, shapes: Sequence[Shape]) -> bool:
        return self._threads == torch.get_num_threads() and (self._shapes is shapes or self._shapes == shapes)

    def size_for(self, tokens: int) -> int | None:
        if self._process and time.monotonic() > self._next_look:
            self._look()
        size = next(size for size in SIZES if size >= tokens)
        return size if size in self._graphs else None

    def graphs(self, size: int) -> list[Compiled]:
        """One for each shape."""
        return self._graphs[size]

    def _look(self) -> None:
        assert self._process is not None
        if (code := self._process.poll()) is not None:
            self._process = None
        self._load()
        if code is not None and self._files:
            logger.warning("Compiling has failed, so decoding stays slower than it could be. See %s.", self._log)

    def _load(self) -> None:
        for size, files in list(self._files.items()):
            if all([_is_whole(file) for file in files.values()]):  # noqa: C419 (each damaged file must be found)
                del self._files[size]
                try:
                    loaded = {shape: load_graph(file) for shape, file in files.items()}
                except Exception as error:  # Such as a temporary folder from which no code may run.
                    logger.warning("Decoding is not compiled, since its code cannot be loaded: %s", first_line(error))
                    self._files.clear()
                    break
                self._graphs[size] = [loaded[shape] for shape in self._shapes]
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def _start_compiling(self, waits: bool) -> None:
        folder = cache_folder()
        failure = self._log.with_suffix(".failed")
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if _compiler() is None:
                if not (told := folder / "no-compiler").exists() or waits:
                    logger.warning("With a C++ compiler such as g++ installed, decoding would be about twice as fast.")
                    told.touch()
                return
            if not waits and failure.exists() and time.time() - failure.stat().st_mtime < _SECONDS_UNTIL_A_RETRY:
                return
            jobs = [[shape, size, str(file)] for size, files in self._files.items() for shape, file in files.items()]
            orders = {"jobs": jobs, "threads": self._threads, "failure": str(failure)}
            # -P keeps the current folder, which may be a checkpoint's, out of Python's path.
            command = [sys.executable, "-P", "-m", f"{__package__}.compiler", json.dumps(orders)]
            paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_PACKAGE.parent)]))
            with self._log.open("ab") as log:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=folder,
                    env=os.environ | {"PYTHONPATH": paths},
                    process_group=None if waits else 0,  # It must outlive a short command, or it would never finish.
                )
            if not waits:
                os.setpriority(os.PRIO_PROCESS, self._process.pid, _LOWEST_PRIORITY)
        except OSError as error:
            remedy = "Set XDG_CACHE_HOME to a folder that you can write to."
            logger.warning("Decoding is not compiled, since %s cannot be used: %s. %s", folder, error.strerror, remedy)
            return
        how = "This takes a minute or two" if waits else "This goes on in the background for a minute or two"
        logger.info("Compiling the decoder layer, for faster decoding. %s, once for each shape of model.", how)


def load_graph(file: Path) -> Compiled:
    """The public way imports the compiler, and runs it to learn about the processor, which takes seconds."""
    return torch._C._aoti.AOTIModelPackageLoader(str(file), "model", False, 1, -1).run  # noqa: SLF001


def _is_whole(file: Path) -> bool:
    """Running damaged machine code could do anything. Such a file is deleted, and so compiled again."""
    if not os.path.isfile(file):
        return False
    damage = OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error
    with suppress(*damage), zipfile.ZipFile(file) as archive:
        if archive.testzip() is None:
            return True
    with suppress(OSError):
        file.unlink()
    return False
