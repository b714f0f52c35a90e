"""The compiled graphs: files in the user's cache folder, which another process writes and this one loads.

A file's name is a hash of all that it depends on. It gets that name only once it is whole and has passed a check, so a
reader needs no lock, and a compiler that is killed leaves nothing that counts.
"""

import hashlib
import json
import logging
import math
import os
import shutil
import subprocess
import sys
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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

# A compiler that has failed is not run again for this long. The cause, such as a full disk, may then have gone.
_SECONDS_UNTIL_A_RETRY = 24 * 3600


def cache_folder() -> Path:
    """A relative path does not count, as the XDG specification says. It could lie in a checkpoint's folder."""
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path("/", os.path.expanduser("~/.cache"))) / "xpos-hf" / "compiled"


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
    """The graphs for some shapes, which are a model's layers and then its head. It has the missing ones compiled.

    So that no prompt has to wait, each size is loaded when a step first needs it, and unless the library `waits` for
    the compiler, that starts at the first step too.
    """

    def __init__(self, shapes: Sequence[Shape], waits: bool) -> None:
        self._shapes = shapes
        self._waits = waits
        self._threads = torch.get_num_threads()
        self._files = {size: {x: file_of(x, size, self._threads) for x in dict.fromkeys(shapes)} for size in SIZES}
        self._log = file_of(shapes[0], 0, self._threads).with_suffix(".log")
        self._graphs: dict[int, list[Compiled]] = {}
        self._next_look = dict.fromkeys(SIZES, 0.0)
        self._process: subprocess.Popen[bytes] | None = None
        self._jobs: list[tuple[Shape, int, str]] = []
        self._order_missing()
        if waits:
            self.start()

    def serves(self, shapes: Sequence[Shape]) -> bool:
        return self._threads == torch.get_num_threads() and (self._shapes is shapes or self._shapes == shapes)

    def size_for(self, tokens: int) -> int | None:
        """The size of the smallest graphs with room for this many tokens, if they are ready."""
        self.start()
        size = next(size for size in SIZES if size >= tokens)
        if size not in self._graphs and time.monotonic() >= self._next_look[size]:
            self._next_look[size] = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            self._report_failure()
            self._load(size)
        return size if size in self._graphs else None

    def graphs(self, size: int) -> list[Compiled]:
        """One for each shape."""
        return self._graphs[size]

    def _load(self, size: int) -> None:
        files = self._files[size]
        if not all(map(os.path.isfile, files.values())):
            return
        try:
            if damaged := [file for file in files.values() if not _is_whole(file)]:
                for file in damaged:  # Running damaged machine code could do anything.
                    file.unlink(missing_ok=True)
                self._order_missing()
                return
            loaded = {shape: load_graph(file) for shape, file in files.items()}
        except Exception as error:  # Such as a temporary folder from which no code may run.
            logger.warning("Decoding is not compiled, since its code cannot be loaded: %s", first_line(error))
            self._next_look = dict.fromkeys(SIZES, math.inf)
        else:
            self._graphs[size] = [loaded[shape] for shape in self._shapes]

    def _order_missing(self) -> None:
        """Note which files are to be compiled, and tell the user."""
        wanted = ((shape, size, str(file)) for size, files in self._files.items() for shape, file in files.items())
        if not (jobs := [job for job in wanted if not os.path.isfile(job[2])]):
            return
        failure = self._log.with_suffix(".failed")
        told = self._log.with_name("no-compiler")
        with _explaining_a_bad_folder():
            cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            has_failed = failure.exists() and time.time() - failure.stat().st_mtime < _SECONDS_UNTIL_A_RETRY
            if _compiler() is None:
                if self._waits or not told.exists():
                    logger.warning("With a C++ compiler such as g++ installed, decoding would be up to twice as fast.")
                    told.touch()
            elif self._waits or not has_failed:
                self._log.touch()
                self._jobs = jobs
                how = "takes" if self._waits else "goes on in the background, also after this command, for"
                logger.info(
                    "Compiling the model's decoder layer, once, to decode faster. This %s a minute or two.", how
                )

    def start(self) -> None:
        """Start the compiler, if there is work for it."""
        if jobs := self._jobs:
            self._jobs = []
            with _explaining_a_bad_folder():
                self._start_process(jobs)

    def _start_process(self, jobs: list[tuple[Shape, int, str]]) -> None:
        import fcntl  # Windows has none, and never gets here.

        orders = {"jobs": jobs, "threads": self._threads, "log": str(self._log)}
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_PACKAGE.parent)]))
        with self._log.open("ab") as log:
            try:  # The compiler inherits this lock with its log, and holds it until it ends in whatever way.
                fcntl.flock(log, fcntl.LOCK_EX | (0 if self._waits else fcntl.LOCK_NB))
            except BlockingIOError:
                return
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.compiler", json.dumps(orders)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._log.parent,  # Python imports from the current folder, which may be a checkpoint's.
                env=os.environ | {"PYTHONPATH": paths},
                process_group=None if self._waits else 0,  # Stopped with each short command, it would never finish.
            )
        if self._waits:
            self._process.wait()
            self._report_failure()
        else:
            os.setpriority(os.PRIO_PROCESS, self._process.pid, _LOWEST_PRIORITY)

    def _report_failure(self) -> None:
        if self._process is not None and self._process.poll():
            self._process = None
            logger.warning("Compiling has failed, so decoding stays slower than it could be. See %s.", self._log)


@contextmanager
def _explaining_a_bad_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"{cache_folder()} cannot be used: {error.strerror}"
        logger.warning("Decoding is not compiled, since %s. Set XDG_CACHE_HOME to a folder of your own.", problem)


def load_graph(file: Path) -> Compiled:
    """The public way imports the compiler, and runs it to learn about the processor, which takes seconds."""
    return torch._C._aoti.AOTIModelPackageLoader(str(file), "model", False, 1, -1).run  # noqa: SLF001


def _is_whole(file: Path) -> bool:
    """It is a zip archive, which has a checksum of each member."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return False
