"""The settings of a process that is ours: the command's or a worker's. The Python calls change none."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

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
    if " " not in (folder := str(compile_cache())):  # torch does not quote it for the C++ compiler
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", folder)
    if platform.libc_ver()[0] == "glibc":  # it would unmap large blocks, and each step fault them in again
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30)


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
