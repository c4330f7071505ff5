"""The PyTorch peers. Each trains `configs`, calls `tick` after every epoch and returns the mean accuracy."""

import tempfile
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from chainrule.build import build_network
from chainrule.config.schema import Config
from chainrule.engine.backends.precision import float32_precision, onednn_is_faster
from chainrule.nn.elman import Recurrence
from chainrule.problem import Problem

Rows = tuple[np.ndarray, np.ndarray]

torch.backends.cudnn.allow_tf32 = False  # equal precision
torch.backends.cudnn.benchmark = True


class LastState(nn.RNN):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(1, 2))[1][0]


class Hashed(nn.Module):
    def __init__(self, dense: nn.Linear, tying: float) -> None:
        super().__init__()
        self.stored = nn.Parameter(
            dense.weight.flatten()[: int(dense.weight.numel() * tying)].detach().clone()
        )
        self.bias = dense.bias
        self.register_buffer("bucket", torch.randint(len(self.stored), (dense.weight.numel(),)))
        self.register_buffer("sign", torch.randn_like(dense.weight).sign())

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.stored.index_select(0, self.bucket).view_as(self.sign) * self.sign, self.bias)


def stock_model(config: Config, problem: Problem, device: str) -> nn.Module:
    twin, layers = build_network([config], problem).to_torch(0), []
    for layer in [twin] if config.model.name == "module" else twin:
        if isinstance(layer, Recurrence):
            layers.append(LastState(layer.drive.in_features, layer.drive.out_features, batch_first=True))
        elif isinstance(layer, nn.Linear) and getattr(config.model, "tying", None):
            layers.append(Hashed(layer, config.model.tying))
        elif not (isinstance(layer, nn.Dropout) and not layers):  # no dropout on the input
            layers.append(layer)
    return nn.Sequential(*layers).to(device, memory_format=torch.channels_last).train()


def fused_optimizer(config: Config, model: nn.Module) -> torch.optim.Optimizer:
    if config.optim.name == "adamw":
        return torch.optim.AdamW(model.parameters(), config.optim.lr, fused=True)
    return torch.optim.SGD(model.parameters(), config.optim.lr, momentum=0.9, fused=True)


def loop(
    configs: list[Config], problem: Problem, train: Rows, val: Rows, device: str, epochs: int, tick: Callable
) -> float:
    (config,) = configs
    x, y, x_val, y_val = (torch.from_numpy(part).to(device) for part in (*train, *val))
    model = stock_model(config, problem, device)
    optimizer = fused_optimizer(config, model)
    for _ in range(epochs):
        model.train()
        order, size = torch.randperm(len(x), device=device), config.data.batch_size
        for inputs, targets in zip(x[order].split(size), y[order].split(size), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        model.eval()
        with torch.inference_mode():
            scores = torch.cat([model(chunk) for chunk in x_val.split(512 if device == "cpu" else 16384)])
            F.cross_entropy(scores, y_val).item()
            accuracy = (scores.argmax(1) == y_val).float().mean().item()
        tick()
    return accuracy


def vmap(
    configs: list[Config],
    problem: Problem,
    train: Rows,
    val: Rows,
    device: str,
    epochs: int,
    tick: Callable,
    compiled: bool = False,
) -> float:
    """torch.func over stacked parameters; on a GPU also compiled, with CUDA graphs."""
    x, y, x_val, y_val = (torch.from_numpy(part).to(device) for part in (*train, *val))
    models = [stock_model(config, problem, device) for config in configs]
    weights = {name: w.detach().contiguous() for name, w in torch.func.stack_module_state(models)[0].items()}
    first, second = ({name: torch.zeros_like(w) for name, w in weights.items()} for _ in range(2))
    lr, drop = torch.tensor([(config.optim.lr, config.model.dropout) for config in configs], device=device).T
    adam, steps = configs[0].optim.name == "adamw", torch.zeros((), device=device)

    def forward(own: dict[str, Tensor], a: Tensor, rate: Tensor | None) -> Tensor:
        for name, layer in models[0].named_children():
            if isinstance(layer, nn.Dropout):  # nn.Dropout has one rate for all runs
                a = a if rate is None else a * ((torch.rand_like(a) >= rate) / (1 - rate))
            elif isinstance(layer, nn.Conv2d):
                a = F.conv2d(a, own[f"{name}.weight"], own[f"{name}.bias"], padding=layer.padding)
            elif isinstance(layer, nn.Linear):
                a = F.linear(a, own[f"{name}.weight"], own[f"{name}.bias"])
            else:
                a = layer(a)
        return a

    gradient = torch.func.grad(lambda own, a, t, rate: F.cross_entropy(forward(own, a, rate), t))

    def step(rows: Tensor) -> None:
        grads = torch.vmap(gradient, randomness="different")(weights, x[rows], y[rows], drop)
        steps.add_(1)
        for name, w in weights.items():
            g, m, v, rate = grads[name], first[name], second[name], lr.view(-1, *[1] * (w.ndim - 1))
            if adam:
                m.lerp_(g, 0.1)
                v.mul_(0.999).addcmul_(g, g, value=0.001)
                direction = (m / (v / (1 - 0.999**steps)).sqrt_().add_(1e-8)).div_(1 - 0.9**steps)
                w.addcmul_(direction.add_(w, alpha=0.01), rate, value=-1)
            else:
                w.addcmul_(m.mul_(0.9).add_(g), rate, value=-1)

    if compiled or device == "cuda":
        for tensor in (x, y, lr, drop, steps, *weights.values(), *first.values(), *second.values()):
            torch._dynamo.mark_static_address(tensor)
        step = torch.compile(step, mode="reduce-overhead" if device == "cuda" else None, dynamic=False)
    seeds = torch.tensor([config.seed for config in configs], device=device)
    for _ in range(epochs):
        order = torch.rand(int(seeds.max()) + 1, len(x), device=device).argsort(1)[seeds]
        for rows in order.split(configs[0].data.batch_size, dim=1):
            step(rows.contiguous())
        evaluate = torch.vmap(lambda own, a: forward(own, a, None), in_dims=(0, None))
        scores = torch.cat([evaluate(weights, chunk) for chunk in x_val.split(512)], dim=1)
        F.cross_entropy(scores.mT, y_val.expand(len(configs), -1)).item()
        accuracy = (scores.argmax(2) == y_val).float().mean().item()
        tick()
    return accuracy


def tuned_vmap(*args: Any) -> float:
    """Beyond what users write: vmap compiled on a CPU too, with chainrule's own choice of matmul kernels."""
    with float32_precision(onednn=onednn_is_faster()):
        return vmap(*args, compiled=True)


def lightning(
    configs: list[Config], problem: Problem, train: Rows, val: Rows, device: str, epochs: int, tick: Callable
) -> float:
    """What users run today: a Trainer with a DataLoader, torchmetrics, TensorBoard, checkpoints and a bar."""
    (config,) = configs

    class Classifier(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = stock_model(config, problem, "cpu")
            self.accuracy = MulticlassAccuracy(problem.outputs, average="micro", validate_args=False)

        def training_step(self, batch: list[Tensor]) -> Tensor:
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
            self.log("train/loss", loss, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch: list[Tensor]) -> None:
            scores = self.model(batch[0])
            self.accuracy.update(scores, batch[1])
            self.log_dict({"val/loss": F.cross_entropy(scores, batch[1]), "val/acc": self.accuracy})

        def on_train_epoch_end(self) -> None:
            tick()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return fused_optimizer(config, self.model)

    rows, val_rows = (TensorDataset(*map(torch.from_numpy, part)) for part in (train, val))
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            accelerator=device,
            devices=1,
            max_epochs=epochs,
            logger=pl.loggers.TensorBoardLogger(folder),
            callbacks=[pl.callbacks.ModelCheckpoint(monitor="val/loss")],
            num_sanity_val_steps=0,
        )
        trainer.fit(
            Classifier(), DataLoader(rows, config.data.batch_size, shuffle=True), DataLoader(val_rows, 512)
        )
    return float(trainer.callback_metrics["val/acc"])
