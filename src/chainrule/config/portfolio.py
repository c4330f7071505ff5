"""The portfolio for tables: varied configs, ordered so that each adds the most to those before it.

scripts/learn_portfolio.py writes the list, and docs/tables.md says how.
"""

import csv
import math
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from chainrule.errors import UserError

Recipe = dict[str, Any]  # dotted keys and their values

LIST = Path(__file__).with_name("portfolio.csv")
TRIALS, FOLDS = 8, 5
STEPS_PER_EPOCH, FEWEST_STEPS = 24, 6
AVERAGED_EPOCHS = 4
MANY_ROWS = 8_000
SHARED: Recipe = {
    "model.max_embedded": 384,
    "model.learn_scale": True,
    "model.bounded": True,
    "optim.beta2": 0.95,
    "optim.warmup": 1.0,
    "optim.schedule": "cosine",
}


@cache
def recipes() -> list[Recipe]:
    with LIST.open(encoding="utf-8", newline="") as file:
        return [{key: yaml.safe_load(cell) for key, cell in row.items()} for row in csv.DictReader(file)]


def _batch_size(rows: int) -> int:
    """A multiple of 8, which suits vector units. Below 128 rows, a step is mostly its update."""
    wanted = max(rows / STEPS_PER_EPOCH, min(rows / FEWEST_STEPS, 128), 32)
    size = min(8 * math.ceil(rows / max(1, round(rows / wanted)) / 8), 256)
    # An epoch's last batch moves the weights as far as any, so it should not be a few rows.
    return next((each for each in range(size, 2 * size, 8) if rows % each >= each / 4), size)


def sized(recipe: Recipe, rows: int) -> Recipe:
    """For so many training rows. Batches grow with them, and past `MANY_ROWS` fewer epochs will do."""
    batch_size = _batch_size(rows)
    share = min(1, math.sqrt(MANY_ROWS / rows))
    lengths = {key: math.ceil(share * recipe[key]) for key in ("trainer.max_epochs", "trainer.patience")}
    ema = round(1 - 1 / max(10, AVERAGED_EPOCHS * min(rows / batch_size, STEPS_PER_EPOCH)), 3)
    return {**SHARED, **recipe, **lengths, "data.batch_size": batch_size, "optim.ema": ema}


def first(trials: int, rows: int, seed: int, without: Collection[str]) -> list[Recipe]:
    """`without` the keys that a user sets. Each has its own seed, since variety helps an ensemble."""
    if trials > len(recipes()):
        raise UserError(f"The portfolio has {len(recipes())} configs, not {trials}. Ask for fewer trials.")
    given = {*without, *(("model.width", "model.depth") if "model.hidden" in without else ())}
    own = (sized(each, rows) | {"seed": (seed + each["seed"]) % 2**32} for each in recipes()[:trials])
    return [{key: value for key, value in recipe.items() if key not in given} for recipe in own]


def picked_by(objective: str) -> str:
    """Unless another metric is named, the loss picks the ensemble: it is less noisy than AUC or accuracy."""
    return "loss" if objective == "auto" else objective
