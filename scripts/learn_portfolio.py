"""Learn the order of the portfolio for tables from validation rows, and report what it is worth on test rows.

    python scripts/learn_portfolio.py FOLDER train [--folds 0 1]   # store each config's predictions
    python scripts/learn_portfolio.py FOLDER order [--write]       # order the configs greedily
    python scripts/learn_portfolio.py FOLDER report [--chart PNG]  # error and time against trials

The candidates are the rows of src/chainrule/config/portfolio.csv: add a row to try another. FOLDER and the
measure are those of compare_tables.py, whose results `report` needs. To see what the list is worth
on new tables, give `order` some `--tables`, and `report` the others.
"""

import argparse
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from compare_tables import Table, answers, error, read_index, read_table, stored_results
from scipy.stats import gmean

from chainrule.config import portfolio
from chainrule.config.portfolio import FOLDS, Recipe
from chainrule.inference.selection import greedy_picks
from chainrule.runs.identity import digest

ROUNDS = 8  # of picking, while ordering: few, since validation rows are few
PRICE = 0.03  # twice the epochs must lower the error by 2 ** PRICE, which is 2%
TRIALS = (1, 2, 4, 8, 16, 32)
NAMES = {
    "catboost": "CatBoost",
    "lightgbm": "LightGBM",
    "realmlp": "RealMLP",
    "tabm": "TabM",
    "default": "One run",
}


def keys_of(table: Table, recipe: Recipe, fold: int) -> Recipe:
    rows = len(table.x) * (FOLDS - 1) // FOLDS
    return portfolio.sized(recipe, rows) | table.keys | {"data.folds": FOLDS, "data.fold": fold}


def path_of(store: Path, table: Table, recipe: Recipe, fold: int) -> Path:
    return store / table.name / f"{digest(keys_of(table, recipe, fold))[:12]}.npz"


def train(store: Path, table: Table, recipes: list[Recipe], folds: list[int]) -> None:
    import chainrule.grid

    jobs = [
        (each, fold) for each in recipes for fold in folds if not path_of(store, table, each, fold).exists()
    ]
    if not jobs:
        return
    points = [keys_of(table, *job) for job in jobs]
    start = time.process_time()
    sweep = chainrule.fit(
        table.x, table.targets, [{key: [value] for key, value in p.items()} for p in points]
    )
    share = (time.process_time() - start) / len(jobs)  # runs of a stack have no times of their own
    (store / table.name).mkdir(parents=True, exist_ok=True)
    for row, (run, job) in enumerate(zip(sweep.runs, jobs, strict=True)):
        model, held_out = sweep.model(row), sweep.validation[run.identity]
        predictions = {
            "val": model.predict_prepared(held_out.x).beliefs,
            "test": answers(model, table, table.test_x),
        }
        path, epochs = path_of(store, table, *job), [run.best_epoch, run.epochs]
        np.savez(path, rows=held_out.rows, seconds=share, epochs=epochs, **predictions)


@dataclass(frozen=True)
class Predictions:
    """Of some configs on one table, over the same folds."""

    table: Table
    truth: np.ndarray  # of the validation rows
    val: np.ndarray  # (configs, rows, outputs), out of fold
    test: np.ndarray  # (configs, rows, outputs), the mean of the folds
    seconds: np.ndarray
    epochs: np.ndarray

    @classmethod
    def read(cls, store: Path, table: Table, recipes: list[Recipe]) -> "Predictions":
        """From the folds that all of them were trained on."""
        folds = [n for n in range(FOLDS) if all(path_of(store, table, each, n).exists() for each in recipes)]
        runs = [[dict(np.load(path_of(store, table, each, fold))) for fold in folds] for each in recipes]
        return cls(
            table,
            table.y[np.concatenate([run["rows"] for run in runs[0]])],
            np.array([np.concatenate([run["val"] for run in own]) for own in runs]),
            np.array([np.mean([run["test"] for run in own], axis=0) for own in runs]),
            np.array([sum(run["seconds"] for run in own) for own in runs]),
            np.array([np.mean([run["epochs"][1] for run in own]) for own in runs]),
        )

    def weights(self, configs: list[int], rounds: int = 25) -> np.ndarray:
        """As the portfolio picks its ensemble: by the loss, for which the true class's share is enough."""
        if self.table.has_amounts:
            misses = self.val[configs, :, 0] - self.truth
            counts = greedy_picks(misses, lambda each: np.square(each).mean(1).tolist(), rounds)
        else:
            shares = self.val[configs][:, np.arange(len(self.truth)), self.truth].clip(1e-15)
            counts = greedy_picks(shares, lambda each: (-np.log(each).mean(1)).tolist(), rounds)
        return counts / counts.sum()

    def val_error(self, configs: list[int]) -> float:
        """Half of each ensemble is the plain mean, which a few validation rows cannot flatter."""
        weights = (self.weights(configs, ROUNDS) + 1 / len(configs)) / 2
        return error(self.table.task, self.truth, np.tensordot(weights, self.val[configs], 1))

    def priced_error(self, configs: list[int]) -> float:
        """A small network's time goes by its epochs, and hardly by its size."""
        return self.val_error(configs) * self.epochs[configs].sum() ** PRICE

    def test_error(self, configs: list[int]) -> float:
        mean = np.tensordot(self.weights(configs), self.test[configs], 1)
        return error(self.table.task, self.table.test_y, mean)


def greedy_order(tables: list[Predictions]) -> list[int]:
    """Each next config lowers the geometric mean of the ensembles' errors most for its time."""
    order, left = list[int](), list(range(len(tables[0].val)))
    while left:
        errors = [gmean([each.priced_error([*order, config]) + 1e-9 for each in tables]) for config in left]
        order.append(left.pop(int(np.argmin(errors))))
    return order


def curve(tables: list[Predictions], catboost: pd.Series) -> pd.DataFrame:
    rows = {}
    for trials in (n for n in TRIALS if n <= len(tables[0].val)):
        first = list(range(trials))
        ratios = np.array([each.test_error(first) / catboost[each.table.name] for each in tables])
        seconds = gmean([each.seconds[first].sum() for each in tables])
        rows[trials] = {
            "error": gmean(ratios),
            "wins": (ratios < 1).sum(),
            "of": len(tables),
            "seconds": seconds,
        }
    return pd.DataFrame(rows).T.rename_axis("trials")


def draw(ours: pd.DataFrame, results: pd.DataFrame, path: Path) -> None:
    """Beside each contender that was measured on all of the same tables."""
    from matplotlib.figure import Figure

    errors, seconds = (
        results.pivot(index="table", columns="contender", values=v).dropna(axis=1)
        for v in ("error", "seconds")
    )
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(ours["seconds"], ours["error"], "o-", label="The portfolio, by its trials")
    points = [(str(trials), row["seconds"], row["error"]) for trials, row in ours.iterrows()]
    for name in errors.columns.intersection(list(NAMES)):
        points.append((NAMES[name], gmean(seconds[name]), gmean(errors[name] / errors["catboost"])))
        axes.plot(*points[-1][1:], "s", color="C0" if name == "default" else "grey")
    for label, *place in points:
        axes.annotate(label, place, (5, 5), textcoords="offset points")
    axes.axhline(1, color="grey", linewidth=0.5)
    axes.set(
        xscale="log", xlabel="CPU seconds a table", ylabel="Error over CatBoost's", xmargin=0.12, ymargin=0.1
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", frameon=False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("step", choices=["train", "order", "report"])
    parser.add_argument("--folds", type=int, nargs="+", default=list(range(FOLDS)))
    parser.add_argument("--first", type=int, help="take only so many configs")
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--write", action="store_true", help="rewrite the list in the new order")
    parser.add_argument("--chart", type=Path, help="draw the report into this file")
    parser.add_argument("--results", type=Path, default=Path("outputs/tables"))
    args = parser.parse_args()

    store, recipes = args.results / "study", portfolio.recipes()[: args.first]
    tables = [read_table(args.folder, name) for name in args.tables or read_index(args.folder).index]
    if args.step == "train":  # as a user would raise search.trials, so that each stage has its own time
        for table, trials in product(tables, (*TRIALS, None)):
            train(store, table, recipes[:trials], args.folds)
        return
    stored = [Predictions.read(store, table, recipes) for table in tables]
    if args.step == "order":
        print("Rows of the list, best first:", order := greedy_order(stored))
        if args.write:
            header, *lines = portfolio.LIST.read_text().splitlines(keepends=True)
            portfolio.LIST.write_text("".join([header, *(lines[row] for row in order), *lines[len(order) :]]))
        return
    results = stored_results(args.results / "capped")
    results = results[results["table"].isin([table.name for table in tables])]
    ours = curve(stored, results.query("contender == 'catboost'").set_index("table")["error"])
    print(ours.round(3))
    if args.chart:
        draw(ours, results, args.chart)


if __name__ == "__main__":
    main()
