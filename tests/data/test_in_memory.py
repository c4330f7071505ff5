"""Rows in memory give the data set that a file of them gives."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from chainrule import UserError
from chainrule.data import (
    datasets_in_memory,
    examples_in_memory,
    is_table,
    load_dataset,
    prepare_dataset,
    store_in_memory,
)
from chainrule.runs.checkpoint import Checkpoint

X, Y = np.random.default_rng(0).normal(5, 3, (60, 4)), np.array(["a", "b", "c"] * 20)


@pytest.fixture
def in_memory(data_config):
    def prepare(x, y, **keys):
        config = data_config("table" if is_table(x) else "arrays", **keys)
        return prepare_dataset(examples_in_memory(x, y, config), config)

    return prepare


def test_a_frame_is_read_as_its_file(in_memory, table, customers, assert_same):
    expected, x = table(customers), customers.drop(columns="y")
    for y in (customers.y, customers[["y"]], customers.y.tolist(), customers.y.to_numpy()):
        assert_same(in_memory(x, y), expected)
    frame = pl.read_csv(customers.to_csv(index=False).encode(), schema_overrides={"zip": pl.String})
    assert_same(in_memory(frame.drop("y"), frame["y"]), expected)


def test_arrays_are_read_as_their_file(in_memory, load, assert_same, tmp_path):
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    expected = load("arrays", path=tmp_path / "data.npz")
    for x, y in ((X, Y), (torch.tensor(X, requires_grad=True), pd.Series(Y)), (X.tolist(), Y.tolist())):
        assert_same(in_memory(x, y), expected)


def test_an_input_may_have_the_targets_name(in_memory, customers):
    dataset = in_memory(customers[["visits"]], customers.visits.shift(-1))
    assert (dataset.problem.input_shape, dataset.problem.task) == ((1,), "regression")


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, Y[:50], r"shape \(60, 4\) and y has \(50,\)"),
        (pd.DataFrame(X), Y[:50], "60 rows and y has 50"),
        (X, [None, *Y[1:]], "no value at index 0"),
        ([[1, 2], [3]], [0, 1], "differ in length"),
        (pd.DataFrame(X, columns=list("abca")), Y, "called a"),
    ],
)
def test_faulty_rows_get_a_plain_message(in_memory, x, y, message):
    with pytest.raises(UserError, match=message):
        in_memory(x, y)


def test_stored_rows_are_written_once_and_read_back(in_memory, compose, customers, assert_same, tmp_path):
    folder, x = tmp_path / "it's [here]", customers.drop(columns="y")
    for pair in ((X, Y), (x, customers.y.rename("plan, (new)"))):
        overrides = store_in_memory(pair, folder)
        assert store_in_memory((pair[0].copy(), pair[1].copy()), folder) == overrides
        assert_same(load_dataset(compose(*overrides).data), in_memory(*pair))
    assert len(list(folder.iterdir())) == 2
    stored = compose(*store_in_memory(customers, folder), "data.target=y")
    assert_same(load_dataset(stored.data), in_memory(x, customers.y))


def test_rows_in_memory_inherit_a_stored_runs_preparation(compose, customers, tmp_path):
    config, x = compose("data=table"), customers.drop(columns="y")
    first = datasets_in_memory(x, customers.y)(config)
    Checkpoint(config, first.problem, first.preparation, {}, 1).write(tmp_path)
    dataset_of, later = (
        datasets_in_memory(x[:30], customers.y[:30]),
        compose("data=table", f"init_from='{tmp_path}'"),
    )
    assert dataset_of(later).preparation == first.preparation != dataset_of(config).preparation
    assert dataset_of(later) is dataset_of(later)
