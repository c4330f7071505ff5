"""The process's state. The command and its workers tune theirs; a Python call puts back what it changes."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, cast

from platformdirs import user_cache_path

from chainrule.memory import core_limit
from chainrule.phrases import printable

_tuned = False


def compile_cache() -> Path:
    """Where compiled code is kept. Importing torch's compiler sets the variable to a temporary folder."""
    chosen = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or "torchinductor_")
    return user_cache_path("chainrule") / "compiled" if chosen.name.startswith("torchinductor_") else chosen


def tune_process() -> None:
    """Call this before torch is imported."""
    global _tuned
    _tuned = True
    gc.set_threshold(100_000)  # at the default, a sweep's configs are walked over and over
    # OpenMP's threads spin for milliseconds between kernels, which stalls them all once a core is shared.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    if cores := core_limit():  # torch and polars would start a thread for each of the host's
        for name in ("OMP_NUM_THREADS", "POLARS_MAX_THREADS"):
            os.environ.setdefault(name, str(cores))
    if " " not in (folder := str(compile_cache())):  # torch does not quote it for the C++ compiler
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", folder)
    if platform.libc_ver()[0] == "glibc":  # it would unmap large blocks, and each step fault them in again
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30)


def is_the_command() -> bool:
    return _tuned


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Torch and Lightning make a million objects that live for ever, which the collector need not walk."""
    if _tuned:
        gc.disable()
    try:
        yield
    finally:
        if _tuned:
            gc.freeze()
            gc.enable()


@contextmanager
def working_directory_on_path() -> Iterator[None]:
    """Last, so that a file there shadows no library."""
    if added := (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        yield
    finally:
        if added and folder in sys.path:
            sys.path.remove(folder)


class _Printable:
    def __init__(self, stream: TextIO) -> None:
        self.unfiltered = stream  # for a progress bar, whose escape codes are ours

    def write(self, text: str | bytes) -> int:
        self.unfiltered.write(printable(text if isinstance(text, str) else text.decode(errors="replace")))
        return len(text)

    @property
    def buffer(self) -> Any:
        """Predictions that go on to a file or a program stay exact."""
        return self if self.isatty() else self.unfiltered.buffer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


@contextmanager
def printable_output() -> Iterator[None]:
    """Spells out the escape codes in all that the block prints, such as labels and the names of files."""
    out, errors = (cast(TextIO, stream and _Printable(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(errors):
        yield
