"""Data that is handed over in Python: DataFrames, arrays and tensors."""

import hashlib
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from chainrule.config.data import DataConfig, Table
from chainrule.config.schema import Config
from chainrule.data import arrays
from chainrule.data.dataset import Dataset, Examples
from chainrule.data.image_statistics import with_mirror_trial
from chainrule.data.loading import AFTER_READING
from chainrule.data.prepare import prepare_dataset
from chainrule.data.preprocessor import Preprocessor
from chainrule.errors import UserError
from chainrule.runs.files import write_whole

if TYPE_CHECKING:
    from polars import DataFrame


def is_table(x: Any) -> bool:
    """Whether `x` is a DataFrame, of pandas or of polars."""
    return hasattr(x, "columns")


def datasets_in_memory(x: Any, y: Any) -> Callable[[Config], Dataset]:
    """What `dataset_for` is for files: the rows are read once, and each data set is prepared once."""
    examples: dict[object, Examples] = {}
    datasets: dict[object, Dataset] = {}

    def read(config: DataConfig, *stored: Preprocessor) -> Examples:
        if (key := (config.model_dump_json(exclude=AFTER_READING), repr(stored))) not in examples:
            examples[key] = examples_in_memory(x, y, config, *stored)
        return examples[key]

    def dataset_of(config: Config) -> Dataset:
        has_trial = config.augment.flip == "auto"
        if (
            key := (config.data.model_dump_json(exclude={"batch_size"}), config.init_from, has_trial)
        ) not in datasets:
            if config.init_from:
                from chainrule.data.inherited import inherited_examples
            rows = inherited_examples(config, read) if config.init_from else read(config.data)
            dataset = prepare_dataset(rows, config.data)
            datasets[key] = with_mirror_trial(dataset) if has_trial else dataset
        return datasets[key]

    return dataset_of


def examples_in_memory(x: Any, y: Any, config: DataConfig, stored: Preprocessor | None = None) -> Examples:
    """As a file of these rows would be read. `config` is a `Table` for a DataFrame, else `Arrays`."""
    if not isinstance(config, Table):
        return arrays.examples_of({"train": checked_arrays(x, y)}, config.task)
    from chainrule.data import tables
    from chainrule.data.tables.formats import frame_table

    if y is None:
        raise UserError("y is None. Give the targets, as in frame[NAME].")
    frame, targets = _frame(x, y)
    return tables.examples_of({"train": frame_table(frame)}, targets, config, stored)


def store_in_memory(data: Any, folder: Path) -> list[str]:
    """Write a DataFrame or a pair (x, y) to a file named for its content. Returns the overrides for it."""
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    if not is_pair and not is_table(data):
        raise UserError(f"data is a {type(data).__name__}. Give a DataFrame, or a pair (x, y).")
    x, y = data if is_pair else (data, None)
    content, targets = io.BytesIO(), list[str]()
    if is_table(x):
        frame, targets = _frame(x, y)
        frame.rechunk().write_parquet(content)
    else:
        x, y = checked_arrays(x, y)
        np.savez(content, x=np.ascontiguousarray(x), y=np.ascontiguousarray(y))
    source, suffix = ("table", "parquet") if is_table(x) else ("arrays", "npz")
    path = folder.absolute() / f"data-{hashlib.sha256(content.getbuffer()).hexdigest()[:12]}.{suffix}"
    if not path.is_file():
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(path, content.getbuffer())
    overrides = [f"data={source}", f"data.path={_quoted(str(path))}"]
    return overrides + [f"data.target=[{','.join(map(_quoted, targets))}]"] * bool(targets)


def without_tensors(rows: Any) -> Any:
    """A tensor may be on a GPU, need gradients or have a type that NumPy lacks."""
    if hasattr(type(rows), "requires_grad"):
        return (rows.float() if rows.is_floating_point() and rows.itemsize < 4 else rows).numpy(force=True)
    if isinstance(rows, dict):
        return {name: without_tensors(column) for name, column in rows.items()}
    if isinstance(rows, list | tuple) and any(hasattr(row, "requires_grad") for row in rows):
        return list(map(without_tensors, rows))
    return rows


def checked_arrays(x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    if hasattr(x, "toarray"):
        raise UserError("x is a sparse matrix. Give x.toarray(), or a DataFrame of the raw columns.")
    x, y = _array(x, "x"), _array(y, "y")
    if not x.ndim or not x.size or x.shape[:1] != y.shape[:1]:
        raise UserError(f"x has shape {x.shape} and y has {y.shape}. Both need the same rows, first.")
    return arrays.require_numbers(x, "x"), arrays.as_labels(y, "y")


def _array(values: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(without_tensors(values))
    except ValueError:
        raise UserError(f"The rows of {name} differ in length. Pad or cut them to one shape.") from None
    if array.dtype.hasobject and array.ndim:  # as pandas holds text, and numbers that may be missing
        from pandas import isna

        if (gaps := np.argwhere(isna(array))).size:
            raise UserError(f"{name} has no value at index {gaps[0, 0]}. Fill it in, or drop that row.")
        return np.array(array.tolist())
    return array


def _frame(x: Any, y: Any) -> tuple["DataFrame", list[str]]:
    """One table of the inputs and then the targets, and the names of the targets."""
    import polars as pl

    from chainrule.data.tables.formats import columns_of

    columns: dict[str, pl.Series] = {}
    for column in columns_of(x):
        if columns.setdefault(column.name, column) is not column:
            raise UserError(f"Two columns of the input are called {column.name}. Rename one.")
    targets = []
    if y is not None:
        if not is_table(y):
            name = "y" if getattr(y, "name", None) in (None, "") else y.name
            y = without_tensors(y)
            if np.ndim(y) not in (1, 2):
                raise UserError(f"y has shape {np.shape(y)}. Give the targets themselves, as in frame[NAME].")
            y = {name: y} if np.ndim(y) == 1 else {f"y{i}": each for i, each in enumerate(np.transpose(y))}
        for column in columns_of(y):
            name = column.name
            if len(column) != len(x):
                raise UserError(
                    f"x has {len(x):,} rows and y has {len(column):,}. Give a target for each row."
                )
            if name in columns and name not in targets and columns[name].equals(column):
                del columns[name]  # the target was left among the inputs
            while name in columns:  # such as tomorrow's price beside today's
                name += "_"
            columns[name] = column
            targets.append(name)
    return pl.DataFrame(columns), targets


def _quoted(text: str) -> str:
    """In Hydra's grammar, where a backslash escapes only a quotation mark and an interpolation."""
    if re.fullmatch(r"/[\w./-]+", text, re.ASCII):  # a plain path, which printed commands then keep plain
        return text
    escaped = re.sub(r"(\\*)('|\$\{)", r"\1\1\\\2", text)
    return "'" + re.sub(r"\\+$", r"\g<0>\g<0>", escaped) + "'"
