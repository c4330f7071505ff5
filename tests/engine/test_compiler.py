"""A compiled step is found again by what it computes, and by nothing else."""

import os
import subprocess
import sys

import pytest
import torch

from chainrule.build import build_stack
from chainrule.engine.backends import compiler
from chainrule.engine.runner import Step, shuffle


class Scaling(torch.nn.Module):
    def __init__(self, rule):
        super().__init__()
        self.rule = rule
        self.register_buffer("value", torch.arange(4.0))

    def forward(self, x):
        self.value.copy_(self.rule(self.value, x))


@pytest.fixture
def library_of(monkeypatch):
    """The file that a step would be compiled into."""

    def name(step, *example):
        asked = []
        monkeypatch.setattr(compiler, "_loaded", {})
        monkeypatch.setattr(compiler, "_for_cpu", lambda function, inputs, library: asked.append(library))
        with torch.no_grad():
            compiler.compiled(step, *example)
        return asked[0]

    return name


def test_rates_and_seeds_share_a_library_and_all_else_gets_its_own(configs, digits, library_of):
    x, y = torch.from_numpy(digits.train.x), torch.from_numpy(digits.train.y)

    def library(*overrides):
        stack = build_stack(
            configs("seed=0,1", "model.dropout=0.2", "optim=adamw", *overrides), digits.problem
        )
        return library_of(Step(stack), x, y, *(part[:, :8].clone() for part in shuffle(stack.streams, 0, 99)))

    assert library() == library("seed=7,8", "optim.lr=0.5", "model.dropout=0.6", "optim.momentum=0.3")
    assert library() == library("optim.eps=1e-3", "optim.beta2=0.9")
    others = ["seed=0,1,2", "model.dropout=0", "model.activation=tanh"]
    others += ["optim.l2=0.1", "loss=hinge", "backprop=autograd", "trainer.precision=64"]
    assert len({library(), *map(library, others)}) == len(others) + 1


def test_a_change_to_a_layers_code_gets_its_own_library(library_of):
    rules = [
        lambda value, x: value - x,
        lambda value, x: x - value,
        lambda value, x: value - x * 2,
        lambda value, x: value - x * 3,
        lambda value, x: value - x * torch.tensor([1.0, 1, 1, 2]),
        lambda value, x: value - x * torch.tensor([1.0, 1, 1, 3]),
    ]
    assert len({library_of(Scaling(rule), torch.ones(4)) for rule in rules}) == len(rules)


def test_a_step_that_branches_on_a_value_is_refused():
    step = Scaling(lambda value, x: value + x if x.sum() > 0 else value)
    with pytest.raises(RuntimeError, match="data-dependent"):
        compiler.compiled(step, torch.ones(4))
    assert step.value.tolist() == [0, 1, 2, 3]


def test_a_plain_tensor_attribute_is_compiled_in():
    constant = torch.tensor([1.0, 2, 3, 4])
    step = Scaling(lambda value, x: value + x * constant)
    compiler.compiled(step, torch.ones(4))(torch.full((4,), 2.0))
    assert step.value.tolist() == [2, 5, 8, 11]


def test_a_later_command_needs_no_compiler_and_a_damaged_library_is_rebuilt(tmp_path):
    program = """
import sys, chainrule.cli
chainrule.process.tune_process()
status = chainrule.cli.run(["train", "trainer.accelerator=cpu", "trainer.max_epochs=1", *sys.argv[1:]])
print("torch._inductor.compile_fx" in sys.modules)
sys.exit(status)
"""
    environment = {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}
    environment["XDG_CACHE_HOME"] = str(tmp_path / "my cache")

    def compiles(seed):
        line = [sys.executable, "-c", program, "trainer.compile=true", f"seed={seed}"]
        done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
        assert "eagerly" not in done.stderr
        assert done.stdout.split()[-1] == str("Compiling" in done.stderr)
        return "Compiling" in done.stderr

    assert [compiles(0), compiles(1)] == [True, False]
    (library,) = tmp_path.rglob("*.pt2")
    library.write_bytes(library.read_bytes()[:5000])
    assert [compiles(2), compiles(3)] == [True, False]
