"""From raw rows to a network's inputs and targets, in the same way for training and for predicting."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from chainrule.data.features import Features, Pixels, Scaled, restored_features
from chainrule.data.targets import Targets

__all__ = ["Pixels", "Preprocessor", "Scaled"]


@dataclass(frozen=True)
class Preprocessor:
    features: Features
    targets: Targets

    @classmethod
    def from_plain(cls, preparation: dict[str, Any]) -> Self:
        return cls(restored_features(preparation), Targets(**preparation["targets"]))

    def to_plain(self) -> dict[str, Any]:
        return {
            "kind": self.features.kind,
            "features": asdict(self.features),
            "targets": asdict(self.targets),
        }
