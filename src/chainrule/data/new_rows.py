"""New rows for a trained model, from a file or from memory, prepared a batch at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from chainrule.config.data import TableFormat
from chainrule.data.in_memory import without_tensors
from chainrule.errors import UserError

Kept = dict[str, Sequence[str | None]]  # columns that pass through to the output


def prepared_batches(
    rows: Any, preparations: Sequence[Any], form: TableFormat, keep: Sequence[str], notes: list[str]
) -> Iterator[tuple[list[np.ndarray], Kept]]:
    """Each batch under each of the `preparations`. Remarks on the input are added to `notes`."""
    from chainrule.data.array_rows import array_chunks
    from chainrule.data.table_rows import table_chunks

    rows = without_tensors(rows)
    if not isinstance(rows, str) and hasattr(rows, "__len__") and len(rows) == 0:
        raise UserError("The input has no rows.")
    if preparations[0].kind == "table":
        chunks = table_chunks(rows, preparations, form, keep, notes)
    else:
        chunks = array_chunks(rows, preparations[0], form, keep, notes)
    for chunk in chunks:
        yield [features.prepare(chunk.raw(features)) for features in preparations], chunk.carried
