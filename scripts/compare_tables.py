"""chainrule beside CatBoost, LightGBM, RealMLP and TabM on public tables: errors and CPU seconds.

    python scripts/compare_tables.py FOLDER [--contenders NAME ...] [--tables NAME ...] [--whole]

FOLDER holds NAME.csv.gz for each table, and index.csv with the columns name, target, task (binary, multiclass
or regression) and drop (columns, with ; between). Each result is stored under --results, and measured once.
The peers need `pip install catboost lightgbm pytabkit`. Set OMP_NUM_THREADS=1, as docs/tables.md does.
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gmean, rankdata

TRAIN_ROWS, TEST_ROWS = 4_000, 6_000


@dataclass(frozen=True)
class Table:
    name: str
    task: str
    x: pd.DataFrame
    y: np.ndarray  # amounts, or the classes' indices
    test_x: pd.DataFrame
    test_y: np.ndarray

    @property
    def has_amounts(self) -> bool:
        return self.task == "regression"

    @property
    def keys(self) -> dict[str, Any]:
        """For `chainrule.fit`, with `targets`. The test rows are not among its rows, so it holds none out."""
        return {
            "data.test_fraction": 0.0,
            "data.task": "regression" if self.has_amounts else "classification",
        }

    @property
    def targets(self) -> np.ndarray:
        """Classes as names that sort as their indices do."""
        return self.y if self.has_amounts else np.char.mod("class %03d", self.y)

    @property
    def categories(self) -> list[str]:
        return list(self.x.select_dtypes("category"))


def read_index(folder: Path) -> pd.DataFrame:
    return pd.read_csv(folder / "index.csv", index_col="name", keep_default_na=False)


def read_table(folder: Path, name: str, whole: bool = False) -> Table:
    entry = read_index(folder).loc[name]
    x = pd.read_csv(folder / f"{name}.csv.gz").sample(frac=1, random_state=0, ignore_index=True)
    x = x.drop(columns=[column for column in entry["drop"].split(";") if column])
    y = x.pop(entry["target"])
    y = y.to_numpy(float) if entry["task"] == "regression" else np.unique(y, return_inverse=True)[1]
    for column in x.select_dtypes(exclude="number"):
        numbers = pd.to_numeric(x[column], errors="coerce").astype(float)
        is_number = numbers.notna().mean() > 0.95  # but for some blank cells
        x[column] = numbers if is_number else x[column].fillna("missing").astype("category")
    cut = len(x) * 2 // 3 if whole else min(len(x) * 2 // 3, TRAIN_ROWS)
    end = len(x) if whole else cut + TEST_ROWS
    return Table(name, entry["task"], x[:cut], y[:cut], x[cut:end], y[cut:end])


def error(task: str, truth: np.ndarray, predicted: np.ndarray) -> Any:
    """RMSE, 1 − AUC or log loss, of (..., rows, outputs) amounts or probabilities."""
    if task == "regression":
        return np.sqrt(np.square(predicted[..., 0] - truth).mean(-1))
    if task == "binary":
        ranks, positives = rankdata(predicted[..., 1], axis=-1), truth.sum()
        return 1 - (ranks[..., truth == 1].mean(-1) - (positives + 1) / 2) / (len(truth) - positives)
    return -np.log(predicted[..., np.arange(len(truth)), truth].clip(1e-15)).mean(-1)


def answers(model: Any, table: Table, rows: pd.DataFrame) -> np.ndarray:
    return model.predict(rows).reshape(-1, 1) if table.has_amounts else model.predict_proba(rows)


def catboost(table: Table) -> np.ndarray:
    from catboost import CatBoostClassifier, CatBoostRegressor

    kind = CatBoostRegressor if table.has_amounts else CatBoostClassifier
    model = kind(cat_features=table.categories, thread_count=1, verbose=False, allow_writing_files=False)
    return answers(model.fit(table.x, table.y), table, table.test_x)


def lightgbm(table: Table) -> np.ndarray:
    from lightgbm import LGBMClassifier, LGBMRegressor

    model = (LGBMRegressor if table.has_amounts else LGBMClassifier)(n_jobs=1, verbose=-1)
    names = list(map(str, range(table.x.shape[1])))  # it refuses some characters
    x, test_x = (rows.set_axis(names, axis=1) for rows in (table.x, table.test_x))
    return answers(model.fit(x, table.y), table, test_x)


def pytabkit(name: str, for_classes: dict[str, Any], table: Table) -> np.ndarray:
    import pytabkit

    kind = getattr(pytabkit, f"{name}_{'Regressor' if table.has_amounts else 'Classifier'}")
    model = kind(device="cpu", n_threads=1, random_state=0, **({} if table.has_amounts else for_classes))
    medians = table.x.median(numeric_only=True)  # it refuses missing numbers
    return answers(model.fit(table.x.fillna(medians), table.y), table, table.test_x.fillna(medians))


def default_run(table: Table) -> np.ndarray:
    import chainrule

    grid = {key: [value] for key, value in table.keys.items()}
    return answers(chainrule.fit(table.x, table.targets, grid).best, table, table.test_x)


def portfolio(table: Table) -> np.ndarray:
    import chainrule

    model = chainrule.Regressor() if table.has_amounts else chainrule.Classifier()
    return answers(model.fit(table.x, table.y), table, table.test_x)


BY_LOG_LOSS = {"val_metric_name": "cross_entropy"}  # which is what is scored, and not the error rate
CONTENDERS: dict[str, Callable[[Table], np.ndarray]] = {
    "catboost": catboost,
    "lightgbm": lightgbm,
    "realmlp": partial(pytabkit, "RealMLP_TD", BY_LOG_LOSS | {"use_ls": False}),
    "tabm": partial(pytabkit, "TabM_D", BY_LOG_LOSS),
    "default": default_run,
    "portfolio": portfolio,
}
LIBRARIES = {"catboost": "catboost", "lightgbm": "lightgbm"}
LIBRARIES |= dict.fromkeys(["realmlp", "tabm"], "pytabkit")
LIBRARIES |= dict.fromkeys(["default", "portfolio"], "chainrule.estimators")


def measure(contender: str, table: Table) -> dict[str, Any]:
    """The time is that of fitting and predicting, without imports."""
    import_module(LIBRARIES[contender])
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        predicted = CONTENDERS[contender](table)
    seconds = time.process_time() - start
    found = float(error(table.task, table.test_y, predicted))
    return {"table": table.name, "contender": contender, "error": found, "seconds": seconds}


def stored_results(folder: Path) -> pd.DataFrame:
    return pd.DataFrame(json.loads(path.read_text()) for path in sorted(folder.glob("*.json")))


def report(results: pd.DataFrame) -> None:
    errors, seconds = (
        results.pivot(index="table", columns="contender", values=v) for v in ("error", "seconds")
    )
    if "catboost" not in errors:
        print(errors.to_string(), seconds.round(1).to_string(), sep="\n\n")
        return
    ratios = errors.div(errors["catboost"], axis=0)
    summary = {
        "tables": ratios.count(),
        "error over CatBoost's": ratios.apply(gmean, nan_policy="omit").round(3),
        "wins": (ratios < 1).sum(),
        "CPU seconds": seconds.apply(gmean, nan_policy="omit").round(1),
    }
    print("Error over CatBoost's", ratios.round(3).to_string(), sep="\n", end="\n\n")
    print("CPU seconds", seconds.round(1).to_string(), sep="\n", end="\n\n")
    print("Geometric means", pd.DataFrame(summary).to_string(), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--contenders", nargs="*", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--whole", action="store_true", help="train on two thirds of all rows")
    parser.add_argument("--results", type=Path, default=Path("outputs/tables"))
    args = parser.parse_args()

    results = args.results / ("whole" if args.whole else "capped")
    results.mkdir(parents=True, exist_ok=True)
    for name in args.tables or read_index(args.folder).index:
        for contender in args.contenders:
            if not (path := results / f"{name}-{contender}.json").exists():
                path.write_text(json.dumps(measure(contender, read_table(args.folder, name, args.whole))))
    report(stored_results(results))


if __name__ == "__main__":
    main()
