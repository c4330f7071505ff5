"""What a reader of new rows hands to a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from chainrule.data.features import Features


@dataclass(frozen=True)
class Chunk:
    """As many rows as are held at a time."""

    # The members of an ensemble may differ in their columns, or in the size of their images.
    raw: Callable[[Features], Any]
    carried: dict[str, Sequence[str | None]] = field(default_factory=dict)  # columns for the output


def is_path(rows: object) -> bool:
    return isinstance(rows, str | Path)
