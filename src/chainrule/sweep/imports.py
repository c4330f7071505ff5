"""Importing torch and Lightning, which takes longer than many a sweep."""

import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from types import ModuleType

from chainrule.cache import compile_cache

own_process = False  # the command sets this; a program that calls the Python API keeps its libraries whole

# Half of Lightning's import goes to two modules that it barely uses. torchmetrics asks whether scipy.signal
# has `hamming`. Lightning asks the compiler whether a whole module was compiled, and to keep out of its
# logging: the command compiles neither.
_STAND_INS: dict[str, dict[str, object]] = {
    "scipy.signal": {"hamming": None},
    "torch._dynamo": {"OptimizedModule": type("OptimizedModule", (), {}), "disable": lambda fn, *_, **__: fn},
}
_KNOWN_RELEASES = {"lightning": "2.6.", "torchmetrics": "1.9."}


def _import_lightning_lightly() -> None:
    """The stand-ins are gone afterwards, so whoever needs the real modules gets them."""
    importlib.import_module("torch")
    absent = [name for name in _STAND_INS if name not in sys.modules]
    for name in absent:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(_STAND_INS[name])
    try:
        importlib.import_module("lightning.pytorch")
    finally:
        for name in absent:
            del sys.modules[name]


@contextmanager
def heavy_imports(lightning: bool = True) -> Iterator[None]:
    compile_cache()  # before torch's compiler is imported, and picks a folder itself
    # OpenMP's threads spin for milliseconds between kernels, which stalls them all once a core is shared.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # The imports make a million objects that live for ever, which the collector would keep walking.
    collecting = gc.isenabled()
    gc.disable()
    try:
        if lightning and own_process and all(version(n).startswith(v) for n, v in _KNOWN_RELEASES.items()):
            _import_lightning_lightly()
        yield
    finally:
        if not gc.get_freeze_count():
            gc.freeze()
        if collecting:
            gc.enable()
