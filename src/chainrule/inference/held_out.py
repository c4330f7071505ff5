"""What runs believe of the rows that they did not train on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chainrule.data import Dataset, Split, dataset_for
from chainrule.errors import UserError
from chainrule.model import Model
from chainrule.runs.checkpoint import Checkpoint
from chainrule.runs.identity import digest, require_same_data
from chainrule.runs.run import Run


@dataclass(frozen=True)
class HeldOut:
    rows: np.ndarray  # as `Split.rows`, or the names of image files
    truth: np.ndarray  # in the user's units
    weights: np.ndarray
    beliefs: np.ndarray  # (rows, outputs)


def stored_datasets(runs: Sequence[Run], checkpoints: Sequence[Checkpoint]) -> list[Dataset]:
    """Each run's data, read again and prepared as its checkpoint says, whichever release fitted that."""
    datasets: dict[str, Dataset] = {}
    keys = [
        digest([run.config.data.model_dump(exclude={"batch_size"}), checkpoint.preparation])
        for run, checkpoint in zip(runs, checkpoints, strict=True)
    ]
    for key, run in zip(keys, runs, strict=True):
        if key not in datasets:
            _require_its_data(run)
            datasets[key] = dataset_for(run.config.model_copy(update={"init_from": str(run.folder)}))
    return [datasets[key] for key in keys]


def _require_its_data(run: Run) -> None:
    source = run.value("data.path") or f"data={run.value('data.name')}"
    if run.value("data.path") and not Path(source).expanduser().exists():
        raise UserError(
            f"This needs the validation rows, and {source} is not there. "
            "Run the command in the folder where the sweep was trained."
        )
    try:
        require_same_data([run])
    except UserError:
        raise UserError(
            f"This needs the validation rows, and {source} no longer reads as it did when {run.folder.name} "
            "was trained. Restore it, or train the sweep again."
        ) from None


def held_out(checkpoints: Sequence[Checkpoint], splits: Sequence[Split]) -> list[HeldOut]:
    """Each run on its own split. Runs that have the same object predict it together."""
    places, found = defaultdict(list), {}
    for place, split in enumerate(splits):
        places[id(split)].append(place)
    for group in places.values():
        model, split = Model([checkpoints[place] for place in group]), splits[group[0]]
        rows = split.rows if split.files is None else split.files
        weights = np.ones(len(split)) if split.weights is None else split.weights
        truth = model.targets.to_own_units(split.y)
        for place, beliefs in zip(group, model.each_belief(split.x), strict=True):
            found[place] = HeldOut(rows, truth, weights, beliefs)
    return [found[place] for place in range(len(splits))]


def pooled(parts: Sequence[HeldOut], weights: Sequence[float] | None = None) -> HeldOut:
    """Each row once, with the mean of the runs that held it out. Over folds, that is out of fold."""
    rows, first = np.unique(np.concatenate([part.rows for part in parts]), return_index=True)
    total, shares = np.zeros((len(rows), parts[0].beliefs.shape[1])), np.zeros((len(rows), 1))
    for part, weight in zip(parts, weights or [1.0] * len(parts), strict=True):
        places = np.searchsorted(rows, part.rows)
        total[places] += weight * part.beliefs
        shares[places] += weight
    return HeldOut(
        rows=rows,
        truth=np.concatenate([part.truth for part in parts])[first],
        weights=np.concatenate([part.weights for part in parts])[first],
        beliefs=(total / shares).astype(parts[0].beliefs.dtype),
    )
