"""Compiling a whole step of fixed shape with Inductor, and finding it again in a later command."""

import importlib.util
import io
import logging
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch
from torch import Tensor, nn

from chainrule.engine.backends.check import undone
from chainrule.engine.module import Module
from chainrule.engine.stack import Stack
from chainrule.nn import Conv2d
from chainrule.process import compile_cache
from chainrule.runs.files import write_whole

log = logging.getLogger(__name__)

Kernel = Callable[[list[Tensor]], object]

OPTIONS: dict[str, Any] = {
    "deterministic": True,  # no choice by timing, so that a command repeats bit for bit
    "size_asserts": False,  # the shapes are part of a step's name
    "cpp.min_chunk_size": 8192,  # fewer values than this are not worth waking a second thread
    # Precompiled headers would leave 300 MB in the temporary folder, and cost more at first than they save.
    "aot_inductor.precompile_headers": False,
    "cpp_cache_precompile_headers": False,
}

_loaded: dict[str, Kernel] = {}  # a sweep's stacks are mostly of one shape


def compiler_available(device: torch.device) -> bool:
    if device.type == "cuda":  # Triton builds its launchers with a C compiler
        return bool(importlib.util.find_spec("triton") and shutil.which(os.environ.get("CC", "gcc")))
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX", default)) is not None


def compiles_safely(stack: Stack, device: torch.device) -> bool:
    """Before 2.13, torch's C++ may update a weight before the backward pass has read it. And 2.13
    miscompiles autograd's backward of a narrow convolution, down to writing out of bounds."""
    if device.type == "cpu" and torch.__version__ < "2.13":
        return False
    layers = stack.network.walk().values()
    by_autograd = [layer for layer in layers if not stack.by_hand or isinstance(layer, Module)]
    return not any(isinstance(layer, Conv2d) or layer.is_foreign for layer in by_autograd)


@contextmanager
def _cache_folder() -> Iterator[None]:
    """Torch's own choice is the temporary folder, which does not outlive a restart."""
    before = dict(os.environ)
    if " " not in (folder := str(compile_cache())):  # torch does not quote it for the C++ compiler
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():  # the compiler sets some of its own
            del os.environ[name]
        os.environ.update(before)


def compiled(step: nn.Module, *example: Tensor, fuse: bool = False) -> Callable[..., object]:
    """`step`, for arguments shaped as `example`. It works in place on the module's own tensors.

    On a GPU, `fuse` makes one kernel of the first dense layer's gradient and its update.
    """
    from chainrule.engine.backends.trace import Trace

    state = dict(step.named_parameters()) | dict(step.named_buffers())
    own = [tensor.detach() for tensor in state.values()]
    inputs = [*own, *example]

    def flat(*tensors: Tensor) -> tuple[()]:
        torch.func.functional_call(step, dict(zip(state, tensors, strict=False)), tensors[len(state) :])
        return ()

    with undone(step), Trace(inputs) as trace:
        flat(*inputs)
    processor = sorted(torch.cpu.get_capabilities().items()), torch.get_num_threads()
    card = own[0].is_cuda and (own[0].device, torch.backends.cuda.matmul.allow_tf32, fuse)
    trace.digest.update(repr((torch.__version__, card or processor, OPTIONS)).encode())
    name = trace.digest.hexdigest()
    if name not in _loaded:
        library = compile_cache() / "steps" / f"{name}.pt2"
        with _cache_folder(), warnings.catch_warnings(action="ignore"):  # its deprecations and advice
            _loaded[name] = (
                _for_cuda(flat, inputs, fuse) if own[0].is_cuda else _for_cpu(flat, inputs, library)
            )
    kernel = _loaded[name]
    return lambda *arguments: kernel([*own, *arguments])


def _graph(function: Callable[..., object], inputs: Sequence[Tensor]) -> torch.fx.GraphModule:
    """Traced without values, so a step that branches on one is refused."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)


def _for_cuda(function: Callable[..., object], inputs: list[Tensor], fuse: bool) -> Kernel:
    """Triton kernels, whose Python calls a graph hides. A library would need CUDA's toolkit to build."""
    from torch import _inductor

    from chainrule.engine.backends.fusion import fuse_updates

    graph = _graph(function, inputs)
    if fuse and not torch.backends.cuda.matmul.allow_tf32:  # the fused kernel would forgo the tensor cores
        graph = fuse_updates(graph)
    kernel = _inductor.compile(graph, [*inputs], options=OPTIONS)
    return lambda tensors: kernel(*tensors)


def _for_cpu(function: Callable[..., object], inputs: list[Tensor], library: Path) -> Kernel:
    """A C++ library. It loads in milliseconds, where importing the compiler alone takes seconds."""
    with suppress(OSError, BadZipFile):  # absent or damaged
        return _load(library)
    from torch import _inductor

    library.parent.mkdir(parents=True, exist_ok=True)
    log.warning("Compiling the step, once for this shape of stack.")
    program, package = torch.export.export(_graph(function, inputs), tuple(inputs)), io.BytesIO()
    _inductor.aoti_compile_and_package(program, package_path=package, inductor_configs=dict(OPTIONS))
    write_whole(library, package.getbuffer())
    return _load(library)


def _load(library: Path) -> Kernel:
    """Torch's own loader imports the compiler, and leaves its unpacked files behind in a killed worker."""
    with ZipFile(library) as package, TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        package.extractall(folder)
        (code,) = (path for path in Path(folder).rglob("*") if path.suffix in (".so", ".pyd"))
        return torch._C._aoti.AOTIModelContainerRunnerCpu(str(code), 1).run
