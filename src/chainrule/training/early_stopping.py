"""Each run's best weights, and its early stopping. All of it stays on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from chainrule.nn.layer import Shadow, per_run


class EarlyStopping(nn.Module):
    patience: Tensor
    best_score: Tensor
    best_epoch: Tensor
    running: Tensor
    diverged: Tensor

    def __init__(
        self, monitor: str, maximize: bool, patience: Sequence[int | None], weights: dict[str, Tensor]
    ) -> None:
        super().__init__()
        runs, self.monitor, self.maximize = len(patience), monitor, maximize
        self.register_buffer("patience", torch.tensor([each or 2**62 for each in patience]), persistent=False)
        self.register_buffer("best_score", torch.full((runs,), -torch.inf, dtype=torch.float64))
        self.register_buffer("best_epoch", torch.zeros(runs, dtype=torch.int64))
        self.register_buffer("running", torch.ones(runs, dtype=torch.bool))
        self.register_buffer("diverged", torch.zeros(runs, dtype=torch.bool))
        self.best = Shadow(weights)

    def state(self) -> dict[str, Tensor]:
        own = {name: tensor for name, tensor in self.named_buffers(recurse=False) if name != "patience"}
        return own | {f"best/{name}": tensor for name, tensor in self.best.tensors().items()}

    def update(
        self,
        epoch: int,
        values: dict[str, Tensor],
        weights: dict[str, Tensor],
        trained: Tensor,
        validates: bool = True,
    ) -> None:
        """Take in an epoch's results for the runs that `trained`. With no validation, the last is best."""
        finite = (values["train/loss"] + values.get("val/loss", 0)).isfinite()
        self.diverged |= trained & ~finite
        improved, unscored = trained & finite, self.best_score == -torch.inf
        if self.monitor in values:
            score = values[self.monitor] if self.maximize else -values[self.monitor]
            improved &= (score > self.best_score) | unscored  # a metric may be undefined, as AUC on one class
            self.best_score = torch.where(improved & ~score.isnan(), score, self.best_score)
        elif validates:  # though not in this epoch
            improved &= unscored
        self.best_epoch.masked_fill_(improved, epoch)
        self.running &= ~trained | (finite & (epoch - self.best_epoch < self.patience))
        for best, tensor in zip(self.best.buffers(), weights.values(), strict=True):
            torch.where(per_run(improved, best), tensor, best, out=best)

    def restore(self, weights: dict[str, Tensor]) -> None:
        for best, tensor in zip(self.best.buffers(), weights.values(), strict=True):
            tensor.copy_(best)
