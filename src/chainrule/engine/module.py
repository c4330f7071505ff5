"""Any torch.nn.Module as a layer: vmap gives it the run axis, and autograd its backward."""

import copy
import math
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from chainrule.engine.recurrent import StepByStep
from chainrule.errors import first_line
from chainrule.nn import Grads, Layer, Mode, Network, Saved, Site, noise
from chainrule.nn.site import ShapeError

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_ROWS = 5  # of the batch that a module is tried on
_SEEDS = 4  # that its constructor is tried under


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Torch's, NumPy's and Python's generators, each put back afterwards."""
    states = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(states[0])
            random.setstate(states[1])


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _python_state(module: nn.Module) -> list[object]:
    values = (value for each in module.modules() for value in vars(each).values())
    plain = [value for value in values if isinstance(value, int | float | str)]
    return [plain, random.getstate(), pickle.dumps(np.random.get_state())]


@dataclass
class Recipe:
    """How to make a module, and what trying it has shown. Every stack of that module shares one."""

    make: Callable[[tuple[int, ...]], nn.Module]  # for examples of this shape
    name: str
    whole: bool = False  # whether it is the whole model, and not one layer among others
    tried: bool = False
    obstacle: str = ""  # why its runs cannot be stacked


class Module(Layer):
    """Each run starts as the module does under that run's seed. Runs that cannot be stacked take turns."""

    def __init__(self, site: Site, recipe: Recipe) -> None:
        super().__init__(site)
        self.recipe, self.site, self.label = recipe, site, "module" if recipe.whole else recipe.name.lower()
        self._unit_keys: dict[tuple[int, int, torch.device], Tensor] = {}
        self._salt = 0 if recipe.whole else 1 + 1000 * site.index + next(site.weight_draws)
        with torch.device("cpu"):  # also where only shapes are wanted, since it must run to show them
            self._key = int(site.unit_keys(1))
            made = {seed: self._make(seed) for seed in dict.fromkeys(site.seeds)}
            # In a list, to stay out of this layer's state: they only ever run on the tensors in `net`.
            self._templates = [made[seed] for seed in site.seeds]
            self.net = nn.Module()
            own = {seed: _tensors(module) for seed, module in made.items()}
            for name, tensor in own[site.seeds[0]].items():
                stacked = torch.stack([own[seed][name].detach() for seed in site.seeds])
                self._hold(name, stacked, tensor.requires_grad)
            self._measure()
            if not recipe.tried:
                recipe.tried = True
                recipe.obstacle = self._obstacle()
        if not recipe.obstacle:
            self._templates = self._templates[:1] * self.runs

    def _example(self, *leading: int) -> Tensor:
        """Of 0 and 1, which an embedding takes too."""
        shape = (*leading, *self.site.shape)
        bits = noise.hashes(noise.seed_keys([0]), math.prod(shape)) & 1
        return bits.view(shape).to(self.site.dtype)

    def _make(self, seed: int) -> nn.Module:
        if self._salt:  # or two layers of one kind would start equal
            seed = int(noise.derive(noise.seed_keys([seed]), self._salt)) % 2**32
        with _seeded(seed, torch.device("cpu")), torch.no_grad():
            module = self.recipe.make(self.site.shape).to(self.site.dtype).eval()
            if any(map(nn.parameter.is_lazy, _tensors(module).values())):
                module(self._example(_ROWS))
        return module

    def _hold(self, name: str, stacked: Tensor, learns: bool) -> None:
        *path, last = name.split(".")
        owner = self.net
        for part in path:
            if part not in dict(owner.named_children()):
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        if learns:
            owner.register_parameter(last, nn.Parameter(stacked, requires_grad=False))
        else:
            owner.register_buffer(last, stacked)

    def _measure(self) -> None:
        """Its output's shape, its products and what it keeps for its backward, from one stock pass."""
        from torch.utils.flop_counter import FlopCounterMode

        module, kept = copy.deepcopy(self._templates[0]).train(), dict[int, int]()

        def keep(tensor: Tensor) -> Tensor:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with (
            _seeded(0, torch.device("cpu")),
            torch.enable_grad(),
            sdpa_kernel(SDPBackend.MATH),
            torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
            FlopCounterMode(display=False) as counter,
        ):
            y = module(self._example(_ROWS).requires_grad_().clone())
        if not isinstance(y, Tensor) or y.ndim < 2 or len(y) != _ROWS:
            found = f"shape {tuple(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise ShapeError(f"For {_ROWS} rows {self.recipe.name} returns {found}, and not (rows, outputs).")
        for tensor in _tensors(module).values():
            kept.pop(tensor.untyped_storage().data_ptr(), None)
        weights = sum(weight.numel() for weight in module.parameters())  # torch counts no recurrent kernel
        self.shape, self.products = tuple(y.shape[1:]), max(counter.get_total_flops() // (2 * _ROWS), weights)
        self.workspace = sum(kept.values()) // (_ROWS * self.site.dtype.itemsize)
        self.depth = sum(not any(each.children()) for each in module.modules())

    def _hides_draws(self) -> bool:
        """Whether its instances under several seeds differ, even on the same parameters and buffers."""
        outputs = []
        for seed in range(_SEEDS):
            module = self._make(seed).train()
            with _seeded(0, torch.device("cpu")), torch.no_grad():
                tensors = {name: own[0].clone() for name, own in _tensors(self.net).items()}
                for name, _ in self.net.named_parameters():  # a layer that starts at 0 would hide all before
                    tensors[name] += torch.rand_like(tensors[name]) / 100
                outputs.append(torch.func.functional_call(module, tensors, self._example(_ROWS)))
        return not all(torch.allclose(each, outputs[0], equal_nan=True) for each in outputs)

    def _obstacle(self) -> str:
        """Empty if the last of three stacked runs gets the scores and gradients that it gets alone."""
        x, keys = self._example(3, _ROWS).movedim(1, -1), noise.hashes(noise.seed_keys([1, 2, 3]), _ROWS)

        def last_of(runs: int) -> list[Tensor]:
            tensors = {name: own[:1].repeat_interleave(runs, 0) for name, own in _tensors(self.net).items()}
            y, pull = self._with_graph(tensors, x[-runs:], Mode(training=True, keys=keys[-runs:]))
            self._call(tensors, x[-runs:], Mode())
            grads = pull(y.cos(), False)[1] if any(True for _ in self.parameters()) else {}
            return [each[-1] for each in (y, *grads.values())]

        try:
            if self._hides_draws():
                return "its constructor draws values that are neither parameters nor buffers"
            with _seeded(0, torch.device("cpu")), torch.no_grad():
                self._call({n: own[:1].clone() for n, own in _tensors(self.net).items()}, x[:1], Mode())
                before = _python_state(self._templates[0])
                pairs = list(zip(last_of(3), last_of(1), strict=True))
                if _python_state(self._templates[0]) != before:
                    return "its forward draws from Python's or NumPy's generator, or keeps a count in Python"
        except Exception as error:  # whatever vmap cannot do, and a release of torch that breaks the noise
            return first_line(error).partition(". ")[0]
        size = max(float(alone.norm()) for _, alone in pairs)
        differs = any((stacked - alone).norm() > 1e-3 * size for stacked, alone in pairs)
        return "stacked, it gives other results than alone" if differs else ""

    @property
    def is_foreign(self) -> bool:
        return True

    def penalized(self) -> set[str]:
        """Matrices and kernels, and not the biases or the scales of norms."""
        return {name for name, tensor in self.named_parameters() if tensor.ndim > 2}

    def _units(self, device: torch.device, draw: int, count: int) -> Tensor:
        if (draw, count, device) not in self._unit_keys:
            key = noise.derive(torch.full((), self._key, dtype=torch.int32, device=device), draw)
            self._unit_keys[draw, count, device] = noise.hashes(key, count)
        return self._unit_keys[draw, count, device]

    def _call(self, tensors: dict[str, Tensor], x: Tensor, mode: Mode) -> Tensor:
        def call(run: int, own: dict[str, Tensor], batch: Tensor) -> Tensor:
            module = self._templates[run].train(mode.training)
            for each in module.modules() if mode.training and len(batch) == 1 else ():
                if isinstance(each, _BATCH_NORMS):  # one row has no spread, and torch would refuse it
                    each.eval()
            output = torch.func.functional_call(module, own, batch)
            module.eval()
            return output

        rows = x.movedim(-1, 1).to(self.site.dtype).contiguous()
        keys = x.new_zeros(1, 1, dtype=torch.int32) if mode.keys is None else mode.keys[:, :1]
        with torch.autocast(x.device.type, x.dtype) if x.dtype == torch.bfloat16 else ExitStack():
            if not self.recipe.obstacle:
                with self._stackable(keys):
                    y = torch.vmap(partial(call, 0), randomness="different")(tensors, rows)
            else:
                outputs = []
                for run, batch in enumerate(rows):
                    own = {name: tensor[run] for name, tensor in tensors.items()}
                    with _seeded((int(keys[run * len(keys) // len(rows)]) ^ self._key) % 2**32, x.device):
                        outputs.append(call(run, own, batch))
                y = torch.stack(outputs)
        return y.movedim(1, -1)

    @contextmanager
    def _stackable(self, keys: Tensor) -> Iterator[None]:
        """Attention's fused kernels have no rule for vmap, and draw their own dropout."""
        from chainrule.engine.backends.hashed_noise import HashedNoise

        with ExitStack() as context:
            attention = torch.backends.mha
            context.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
            attention.set_fastpath_enabled(False)
            context.enter_context(sdpa_kernel(SDPBackend.MATH))
            context.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "There is a performance drop")  # vmap loops over that kernel
            if any(isinstance(each, nn.RNNBase) for each in self._templates[0].modules()):
                context.enter_context(StepByStep())
            context.enter_context(HashedNoise(keys, partial(self._units, keys.device)))
            yield

    def _with_graph(self, tensors: dict[str, Tensor], x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        leaves = {name: tensors[name].detach().requires_grad_() for name, _ in self.net.named_parameters()}
        x = x.detach().requires_grad_(not self.recipe.whole)
        with torch.enable_grad():
            rows = x.clone() if x.requires_grad else x  # the module may work in place
            y = self._call(tensors | leaves, rows, mode)

        def pull(dy: Tensor, need_dx: bool) -> tuple[Tensor | None, Grads]:
            wanted = [*leaves.values(), *[x] * need_dx]
            grads = torch.autograd.grad(y, wanted, dy.to(y.dtype), materialize_grads=True)
            own = {f"net.{name}": grad for name, grad in zip(leaves, grads, strict=False)}
            return (grads[-1] if need_dx else None), own

        return y.detach(), pull

    def forward(self, x: Tensor, mode: Mode) -> tuple[Tensor, Saved]:
        tensors = _tensors(self.net)
        under_autograd = x.requires_grad or any(tensor.requires_grad for tensor in tensors.values())
        if mode.training and not under_autograd:
            return self._with_graph(tensors, x, mode)

        def pull(*args: Any) -> tuple[Tensor | None, Grads]:  # outside training it is seldom asked for
            return self._with_graph(tensors, x, mode)[1](*args)

        return self._call(tensors, x.clone(), mode), pull

    def backward(self, dy: Tensor, saved: Saved, need_dx: bool = True) -> tuple[Tensor | None, Grads]:
        return saved(dy, need_dx)

    def to_torch(self, run: int) -> nn.Module:
        module = copy.deepcopy(self._templates[run])
        for name, tensor in _tensors(module).items():
            tensor.data = _tensors(self.net)[name][run].detach().clone()
        return module


class WholeModule(Network):
    """A user's module behind the input's dropout and augmentation, which do nothing outside training."""

    def to_torch(self, run: int) -> Any:
        last = self.layers[-1][1]
        return last.to_torch(run) if isinstance(last, Module) else super().to_torch(run)
