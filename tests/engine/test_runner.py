"""What a CUDA graph relies on, as far as a CPU can show it, and the graph itself where there is a GPU."""

import gc
import signal
import subprocess
import sys
import weakref
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from chainrule import interrupts
from chainrule.build import build_stack, stack_order
from chainrule.engine.backends import compiler
from chainrule.engine.backends.check import verified
from chainrule.engine.backends.cuda_graph import Graphs
from chainrule.engine.backends.precision import float32_precision, onednn_is_exact
from chainrule.engine.runner import Rows, Runner, Step, shuffle, shuffles
from chainrule.nn import Flatten, noise
from chainrule.training.early_stopping import EarlyStopping

NOISY = [
    "seed=0,1",
    "model.dropout=0.1,0.4",
    "model.input_dropout=0.1",
    "augment.shift=1",
    "trainer.precision=64",
]
MODELS = [
    ["optim=adamw", "model.tying=0.25", "model.batch_norm=true", "class_weights=balanced"],
    ["model=cnn", "model.channels=[4,6]", "optim.max_norm=1", "optim.clip_norm=1", "optim.l1=0.001"],
    ["model=cnn", "model.channels=[17]", "augment.flip=true", "loss=hinge"],
    ["model=resnet", "model.channels=[40,48]", "model.blocks=0", "optim=muon"],
    ["model.learn_scale=true", "model.embedding=piecewise", "model.embedding_size=2", "model.hidden=[5]"],
    ["model=elman", "optim.momentum_kind=nesterov", "optim.l2=0.01"],
    [
        "model.depth=3,1",
        "model.width=5,8",
        "model.activation=gelu,sigmoid",
        "model.residual=true",
        "model.layer_norm=true",
        "optim.ema=0.9",
        "label_smoothing=0.1",
    ],
    [
        "model=custom",
        "model.layers=[{_target_:Conv2d,channels:3,kernel:3},{_target_:torch.nn.BatchNorm2d,num_features:3},{_target_:GlobalAvgPool2d},{_target_:torch.nn.Dropout},{_target_:Activation,function:silu}]",
    ],
]


def runner(runs, digits, device="cpu", batch=32, compile=False):
    x, y = (torch.from_numpy(part).to(device) for part in (digits.train.x, digits.train.y))
    runs = [runs[place] for place in stack_order(runs)]
    return Runner(
        build_stack(runs, digits.problem).to(device), Rows(x, y, None, [len(x)]), batch, compile=compile
    )


def step_by_step(runner):
    """An epoch with no fixed buffers and no graph."""
    order = shuffle(runner.stack.streams, 0, len(runner.data.x))
    for rows, keys in zip(*(part.split(runner.batch_size, dim=1) for part in order), strict=True):
        Step(runner.stack)(runner.data.x, runner.data.y, rows, keys)


class Devices(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        leaves = torch.utils._pytree.tree_leaves([args, result])
        # A Python number arrives as a tensor with no axes, and is passed to a kernel by value.
        self.seen |= {leaf.device.type for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.ndim}
        return result


@pytest.mark.parametrize("model", MODELS, ids=" ".join)
def test_an_epoch_reads_nothing_back_and_makes_no_cpu_tensor(configs, digits, model):
    runs = configs(*NOISY, *model)
    meta = runner(runs, digits, "meta", batch=500)
    keeper = EarlyStopping("val/loss", False, [3] * len(runs), meta.stack.scoring_weights).to("meta")
    with Devices() as devices:
        meta.run(0, 0, 3)
        scores = meta.stack.scores(meta.data.x[:50])
        losses = meta.stack.loss.values(scores, meta.data.y[None, :50]).mean(1)
        keeper.update(
            1,
            {"train/loss": meta.stack.loss_sum, "val/loss": losses},
            meta.stack.scoring_weights,
            keeper.running,
        )
    assert devices.seen == {"meta"}


@pytest.mark.parametrize("model", MODELS, ids=" ".join)
def test_replays_do_what_single_steps_do_and_move_no_tensor(configs, digits, model, device, caplog):
    replayed, plain = (runner(configs(*NOISY, *model), digits, device) for _ in range(2))
    addresses = [tensor.data_ptr() for tensor in replayed.stack.state_dict().values()]
    with float32_precision():
        replayed.run(0, 0, 3)
        replayed.run(0, 3, 40)
        step_by_step(plain)
    torch.testing.assert_close(replayed.stack.state_dict(), plain.stack.state_dict(), rtol=1e-9, atol=1e-9)
    assert addresses == [tensor.data_ptr() for tensor in replayed.stack.state_dict().values()]
    assert "Training eagerly" not in caplog.text


@pytest.mark.parametrize(
    "model", [*MODELS, ["backprop=autograd"], ["trainer.precision=bf16-mixed"]], ids=" ".join
)
def test_a_recorded_step_gives_the_eager_steps_bits(configs, digits, model):
    recorded, eager = (
        runner(configs(*NOISY, "trainer.precision=32", *model), digits, batch=200) for _ in range(2)
    )
    recorded.replays_for = 100
    for each in (recorded, eager):
        each.run(0, 0, 3)
        each.stack.optimizer.rate.mul_(0.5)
        each.run(0, 3, 7)
    assert recorded._eager not in recorded._steps.values()
    torch.testing.assert_close(recorded.stack.state_dict(), eager.stack.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("read", [lambda x: x.max().item(), lambda x: x.numpy().max()])
def test_a_step_that_reads_a_value_is_not_replayed(configs, digits, read, monkeypatch, caplog):
    monkeypatch.setattr(
        Flatten, "forward", lambda self, x, mode: (x.flatten(1, -2) * float(read(x[..., :1].sum(3))), x)
    )
    reading = runner(configs("seed=0"), digits)
    reading.replays_for = 100
    reading.run(0, 0, 2)
    assert list(reading._steps.values()) == [reading._eager] and not caplog.text


@pytest.mark.parametrize("model", MODELS[3:5], ids=" ".join)
def test_steps_can_be_traced_for_the_compiler(configs, digits, model, monkeypatch, caplog):
    """Without the C++ compiler, which takes most of the time."""

    def traced(function, inputs, library):
        graph = compiler._graph(function, inputs)
        return lambda tensors: graph(*tensors)

    monkeypatch.setattr(compiler, "_for_cpu", traced)
    monkeypatch.setattr(compiler, "_loaded", {})
    compiled = runner(configs("trainer.precision=64", *model), digits, "cpu", 37, True)
    compiled.run(0, 0, 1)
    assert compiled._steps[37] is not compiled._eager and "Training eagerly" not in caplog.text


@pytest.mark.parametrize("model", MODELS[:2], ids=" ".join)
def test_compiled_steps_do_what_eager_ones_do(configs, digits, model, device, caplog):
    compiled, eager = (runner(configs(*NOISY, *model), digits, device, 37, each) for each in (True, False))
    for each in (compiled, eager):
        each.run(0, 0, 3)
        each.stack.optimizer.rate.mul_(0.5)  # a schedule must reach the compiled code
        each.run(0, 3, 6)
    assert compiled._steps[37] is not compiled._eager and "Training eagerly" not in caplog.text
    torch.testing.assert_close(compiled.stack.state_dict(), eager.stack.state_dict(), rtol=1e-7, atol=1e-8)


@pytest.mark.gpu
def test_a_fused_float32_step_follows_the_eager_one(configs, digits, caplog):
    runs = configs("seed=0,1", "optim.lr=0.01,0.05", "model.activation=tanh", "model.dropout=0.2")
    fused, eager = (runner(runs, digits, "cuda", 37, each) for each in (True, False))
    fused.fuse = True
    with float32_precision():
        for each in (fused, eager):
            each.run(0, 0, 34)
    assert "Training eagerly" not in caplog.text
    torch.testing.assert_close(fused.stack.state_dict(), eager.stack.state_dict(), rtol=1e-4, atol=1e-5)


def test_the_fused_kernel_is_used_only_when_asked_for(train, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "chainrule.engine.runner.compiled", lambda step, *example, fuse: asked.append(fuse) or step
    )
    brief = ["trainer.compile=true", "trainer.max_epochs=1", "logging.figures=false", "rerun=true"]
    train(*brief)
    train(*brief, "trainer.fused_update=true")
    assert asked == [False, True]


def test_a_refused_graph_outlives_the_ones_before_it(configs, digits, monkeypatch):
    """With stand-ins for CUDA's calls. Destroying a graph would free a workspace that the others use."""
    made = []

    class Graph:
        def __init__(self):
            made.append(weakref.ref(self))

        def replay(self):
            """Does nothing, and so differs from the eager step."""

    for name in ("Stream", "current_stream", "current_device", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    for name in ("stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, lambda *args, **kwargs: nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    captured = runner(configs(*NOISY), digits)
    captured.graphs = Graphs(captured.stack)
    captured.capture = captured.graphs.capture
    captured.run(0, 0, 3)
    gc.collect()
    assert captured.capture is None and made[0]() is not None


def refusing(play):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "complaint"),
    [
        (lambda play: play, None),
        (lambda play: lambda: None, "differs"),
        (lambda play: lambda: (play(), play()), "differs"),
        (refusing, "not permitted"),
    ],
)
def test_a_graph_is_trusted_only_if_it_replays_the_eager_step(configs, digits, capture, complaint, caplog):
    captured, plain = (runner(configs(*NOISY, *MODELS[0]), digits) for _ in range(2))
    captured.capture = capture
    captured.run(0, 0, 40)
    step_by_step(plain)
    assert (captured.capture is None) == bool(complaint)
    assert [complaint in message for message in caplog.messages] == [True] * bool(complaint)
    # The checks themselves trained nothing.
    torch.testing.assert_close(captured.stack.state_dict(), plain.stack.state_dict(), rtol=0, atol=0)


def test_a_step_that_does_not_compile_runs_eagerly(configs, digits, monkeypatch, caplog):
    def broken(*args, **kwargs):
        raise FileNotFoundError("omp.h")

    monkeypatch.setattr("torch._inductor.aoti_compile_and_package", broken)
    compiled, eager = (runner(configs(*NOISY), digits, batch=41, compile=each) for each in (True, False))
    for each in (compiled, eager):
        each.run(0, 0, 3)
    assert sum("omp.h" in message for message in caplog.messages) == 1
    torch.testing.assert_close(compiled.stack.state_dict(), eager.stack.state_dict(), rtol=0, atol=0)


def test_ctrl_c_in_the_compiler_trains_no_step_eagerly(configs, digits, monkeypatch, caplog):
    def killed(*args, fuse):
        monkeypatch.setattr(interrupts, "received", [signal.SIGINT])
        raise RuntimeError("C++ compile error")

    monkeypatch.setattr("chainrule.engine.runner.compiled", killed)
    stopped = runner(configs(*NOISY), digits, compile=True)
    with pytest.raises(interrupts.Interrupted):
        stopped.run(0, 0, 3)
    assert not caplog.text and not stopped.stack.loss_sum.any()


def no_momentum(stack, step):
    for slots in stack.optimizer.slots:
        next(slots.buffers()).zero_()
    step()


def one_run_stands_still(stack, step):
    before = {name: weight[2].clone() for name, weight in stack.weights.items()}
    step()
    for name, weight in stack.weights.items():
        weight[2] = before[name]


def one_nan(stack, step):
    step()
    stack.weights["linear2.bias"][1, 3] = torch.nan


def rate_off_by_a_hundredth(stack, step):
    stack.optimizer.rate[3] *= 1.01
    step()
    stack.optimizer.rate[3] /= 1.01


def checks(configs, digits, fault, *overrides):
    stack = build_stack(configs("seed=range(4)", *overrides), digits.problem)
    x, y, rows = torch.from_numpy(digits.train.x), torch.from_numpy(digits.train.y), torch.arange(32)[None]

    def step(rows=rows):
        Step(stack)(x, y, rows, rows.int())

    return verified(lambda: lambda: fault(stack, step), step, (), stack)


@pytest.mark.parametrize("optim", ["optim=sgd", "optim=adamw"])
@pytest.mark.parametrize("fault", [no_momentum, one_run_stands_still, one_nan, rate_off_by_a_hundredth])
def test_a_planted_fault_fails_the_check(configs, digits, fault, optim):
    assert not checks(configs, digits, fault, optim)


@pytest.mark.parametrize("precision", [32, 64, "bf16-mixed"])
@pytest.mark.parametrize("model", ["model=mlp", "model=cnn"])
def test_other_rounding_passes_the_check(configs, digits, model, precision):
    """Under AdamW with batch norm, where a bias's whole gradient is rounding."""

    def rows_reversed(stack, step):
        step(torch.arange(32).flip(0)[None])

    noisy = ["optim=adamw", "model.batch_norm=true", f"trainer.precision={precision}"]
    assert checks(configs, digits, rows_reversed, model, *noisy)


def test_a_miscompiled_step_is_caught(configs, digits, monkeypatch, caplog):
    monkeypatch.setattr(
        "chainrule.engine.runner.compiled",
        lambda step, *example, fuse: lambda *args: (step(*args), step(*args)),
    )
    compiled, eager = (runner(configs(*NOISY), digits, compile=each) for each in (True, False))
    for each in (compiled, eager):
        each.run(0, 0, 40)
    assert "differs from the eager step" in caplog.text
    torch.testing.assert_close(compiled.stack.state_dict(), eager.stack.state_dict(), rtol=0, atol=0)


def test_epochs_shuffled_ahead_are_those_shuffled_singly():
    streams = noise.seed_keys([0, 5])
    for epoch, ahead in enumerate(shuffles(streams, 3, 4, 50), 3):
        places, keys = noise.hashes(noise.derive(streams, epoch), 100).chunk(2, dim=1)
        torch.testing.assert_close(ahead, (places.argsort(1), keys), rtol=0, atol=0)


def test_products_stay_true_float32(device):
    torch.manual_seed(0)
    a, b = torch.randn(2, 4, 200, 200, device=device)
    with float32_precision(onednn=device == "cpu" and onednn_is_exact(lambda: [a @ b])):
        product, convolved = a @ b, torch.conv2d(a.view(4, 25, 40, 40), b.view(-1, 25, 4, 4)[:32])
    assert (product - a.double() @ b.double()).abs().max() < 2e-4  # TF32 would be off by 1e-2
    exact = torch.conv2d(a.view(4, 25, 40, 40).double(), b.view(-1, 25, 4, 4)[:32].double())
    assert (convolved - exact).abs().max() < 5e-4


def test_a_shape_that_onednn_rounds_keeps_it_out():
    a = torch.randn(3, 50, 50)

    def product():
        rounds = torch.backends.mkldnn.matmul.fp32_precision == "bf16"
        return [a @ a, a.bfloat16().float() @ a if rounds else a @ a]

    assert not onednn_is_exact(product)


def test_onednn_has_an_off_switch(train, monkeypatch):
    monkeypatch.setattr("chainrule.engine.backends.precision.onednn_is_faster", lambda: True)
    asked = []
    monkeypatch.setattr(
        "chainrule.engine.backends.precision.onednn_is_exact", lambda compute: asked.append(compute())
    )
    large = ["seed=range(8)", "model.hidden=[256]", "trainer.max_epochs=1", "logging.figures=false"]
    train(*large, "trainer.accelerator=cpu", "trainer.onednn=false")
    assert not asked
    train(*large, "trainer.accelerator=cpu", "rerun=true")
    assert asked


FLAGS = """
import torch
from chainrule.engine.backends.precision import float32_precision, onednn_is_exact
b = torch.backends
readers = [torch.get_float32_matmul_precision, lambda: b.cuda.matmul.allow_tf32, lambda: b.cudnn.allow_tf32]
owners = [b, b.cudnn, b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn.matmul, b.mkldnn.conv]

def read(reader):
    try:
        return reader()
    except RuntimeError:
        return "mixed"

def flags():
    return [*map(read, readers), *(owner.fp32_precision for owner in owners), b.cudnn.benchmark]

for setting in [
    "pass",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'none'; torch.set_float32_matmul_precision('high')",
    "b.cudnn.conv.fp32_precision = 'ieee'; b.cudnn.benchmark = True",
    "torch.set_float32_matmul_precision('medium'); b.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('highest'); b.cuda.matmul.fp32_precision = 'tf32'",
]:
    exec(setting)
    before = flags()
    for tf32 in (False, True):
        with float32_precision(tf32):
            assert [reader() for reader in readers] == ["high" if tf32 else "highest", tf32, tf32], setting
            assert [owner.fp32_precision == "tf32" for owner in owners[2:5]] == [tf32] * 3, setting
            assert {owner.fp32_precision for owner in owners[5:]} <= {"ieee", "none"}, setting
        assert flags() == before, (setting, before, flags())
"""


def test_any_precision_flags_of_the_callers_give_way_to_one_state_and_come_back():
    subprocess.run([sys.executable, "-c", FLAGS], check=True)
