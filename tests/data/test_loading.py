"""A data set is prepared once for a sweep, and the cache of them stays bounded."""

import csv
import weakref

import numpy as np
import pandas as pd
import pytest

from chainrule.data import Preprocessor, dataset_for, loading, release_datasets


def test_runs_with_the_same_data_share_one_data_set(configs):
    grid = configs("data.folds=10", "data.fold=range(10)", "data.batch_size=8,16")
    first = [dataset_for(config) for config in grid]
    assert len(set(map(id, first))) == 10
    assert all(dataset_for(config) is dataset for config, dataset in zip(grid, first, strict=True))


def test_cached_data_is_bounded_and_released(load, monkeypatch):
    monkeypatch.setattr(loading, "host_memory", lambda: 4 * 2_000_000)
    held = [weakref.ref(load("digits", split_seed=seed)) for seed in range(100, 110)]  # 0.5 MB each
    assert 1 <= sum(each() is not None for each in held) <= 4
    release_datasets(keep_bytes=0)
    assert not any(each() for each in held)


def test_a_preprocessor_survives_its_plain_form(table, customers, digits):
    for dataset in (table(customers), digits):
        assert Preprocessor.from_plain(dataset.preparation) == dataset.preprocessor


def test_reading_leaves_the_csv_module_alone(table, customers):
    table(customers)
    assert csv.field_size_limit() == 131_072


@pytest.mark.parametrize("late", ["NA", " 2.5 ", '"2,500.5"'])
def test_a_cell_that_polars_cannot_parse_may_come_late(table, raw_column, monkeypatch, late):
    monkeypatch.setattr("chainrule.data.tables.formats.batch_rows", lambda width: 30)
    values = np.random.default_rng(0).normal(0, 1000, 200).round(2)
    content = pd.DataFrame({"x": values, "y": ["a", "b"] * 100}).to_csv(index=False) + f"{late},a\n"
    last = {"NA": values.mean(), " 2.5 ": 2.5}.get(late, 2500.5)
    found = raw_column(table(content, val_fraction=0.0, test_fraction=0.0))
    np.testing.assert_allclose(found, [*values, last], atol=1e-3)
