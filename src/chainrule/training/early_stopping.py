"""Each run's best weights, and its early stopping. All of it stays on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from chainrule.nn.layer import per_run
from chainrule.problem import higher_is_better


class EarlyStopping(nn.Module):
    patience: Tensor
    best_score: Tensor
    best_epoch: Tensor
    running: Tensor
    diverged: Tensor

    def __init__(self, monitor: str, patience: Sequence[int | None], network: nn.Module) -> None:
        super().__init__()
        runs, self.monitor = len(patience), monitor
        self.register_buffer("patience", torch.tensor([each or 2**62 for each in patience]), persistent=False)
        self.register_buffer("best_score", torch.full((runs,), -torch.inf, dtype=torch.float64))
        self.register_buffer("best_epoch", torch.zeros(runs, dtype=torch.int64))
        self.register_buffer("running", torch.ones(runs, dtype=torch.bool))
        self.register_buffer("diverged", torch.zeros(runs, dtype=torch.bool))
        self.best = nn.Module()
        for place, tensor in enumerate(_stored(network)):
            self.best.register_buffer(str(place), tensor.clone())

    def update(
        self, epoch: int, values: dict[str, Tensor], network: nn.Module, validates: bool = True
    ) -> None:
        """Take in an epoch's results. With no validation at all, the last weights count as best."""
        finite = (values["train/loss"] + values.get("val/loss", 0)).isfinite()
        self.diverged |= self.running & ~finite
        improved = self.running & finite
        if self.monitor in values:
            score = values[self.monitor] if higher_is_better(self.monitor) else -values[self.monitor]
            improved &= score > self.best_score
            self.best_score = torch.where(improved, score, self.best_score)
        elif validates:  # though not in this epoch
            improved &= self.best_score == -torch.inf
        self.best_epoch.masked_fill_(improved, epoch)
        self.running &= finite & (epoch - self.best_epoch < self.patience)
        for best, tensor in zip(self.best.buffers(), _stored(network), strict=True):
            torch.where(per_run(improved, best), tensor, best, out=best)

    def restore(self, network: nn.Module) -> None:
        for best, tensor in zip(self.best.buffers(), _stored(network), strict=True):
            tensor.copy_(best)


def _stored(network: nn.Module) -> list[Tensor]:
    return list(network.state_dict().values())
