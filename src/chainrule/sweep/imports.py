"""Importing torch and Lightning, which takes longer than many a sweep."""

import gc
import importlib
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from types import ModuleType

from chainrule.cache import compile_cache

own_process = False  # the command sets this; a program that calls the Python API keeps its libraries whole

_KNOWN_RELEASES = {"lightning": "2.6.", "torchmetrics": "1.9."}


def _import_base_metrics() -> None:
    """torchmetrics imports every metric, and with them scipy.signal and, where installed, torchvision and
    transformers. Lightning needs two base classes. The rest is loaded when someone asks for it."""
    spec = importlib.util.find_spec("torchmetrics")
    assert spec and spec.loader
    load = spec.loader.exec_module
    package = sys.modules["torchmetrics"] = importlib.util.module_from_spec(spec)
    vars(package).update(__version__=version("torchmetrics"), _logger=logging.getLogger("torchmetrics"))
    importlib.import_module("torchmetrics.utilities")  # first, or the imports would run in a circle
    for name, module in (("Metric", "metric"), ("MetricCollection", "collections")):
        setattr(package, name, getattr(importlib.import_module(f"torchmetrics.{module}"), name))

    def the_rest(name: str) -> object:
        del package.__getattr__
        load(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = the_rest


def _import_lightning_lightly() -> None:
    """Lightning asks torch's compiler whether a whole module was compiled, and to keep out of its logging.
    The command compiles neither, so a stand-in answers, and is gone afterwards."""
    importlib.import_module("torch")
    if {"torchmetrics", "torch._dynamo"} & set(sys.modules):
        return
    _import_base_metrics()
    stand_in = sys.modules["torch._dynamo"] = ModuleType("torch._dynamo")
    vars(stand_in).update(OptimizedModule=type("OptimizedModule", (), {}), disable=lambda fn, *_, **__: fn)
    try:
        importlib.import_module("lightning.pytorch")
    finally:
        del sys.modules["torch._dynamo"]


@contextmanager
def heavy_imports(lightning: bool = True) -> Iterator[None]:
    compile_cache()  # before torch's compiler is imported, and picks a folder itself
    # OpenMP's threads spin for milliseconds between kernels, which stalls them all once a core is shared.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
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
