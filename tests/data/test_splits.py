import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chainrule import UserError
from chainrule.data import write_split
from chainrule.data.dataset import split_rows

STRATA = np.repeat([0, 1, 2], [600, 300, 100])


@given(counts=st.lists(st.integers(1, 60), min_size=2, max_size=6), seed=st.integers(0, 99))
def test_parts_are_disjoint_stratified_and_train_on_every_class(data_config, counts, seed):
    strata = np.repeat(np.arange(len(counts) + 1), [40, *counts])
    parts = split_rows(strata, {}, data_config("digits", split_seed=seed))
    assert sorted(np.concatenate(list(parts.values()))) == list(range(len(strata)))
    assert len(parts["val"]) == len(parts["test"]) == round(0.15 * len(strata))
    assert set(strata[parts["train"]]) == set(strata)
    for label, count in enumerate(np.bincount(strata)):
        assert abs(np.sum(strata[parts["test"]] == label) - 0.15 * count) < 2


def test_the_split_follows_its_own_seed(data_config):
    first, again, other = (split_rows(STRATA, {}, data_config("digits", split_seed=s)) for s in (0, 0, 1))
    assert np.array_equal(first["test"], again["test"])
    assert not np.array_equal(first["test"], other["test"])


def test_folds_validate_each_row_once_and_share_the_test_rows(data_config):
    folds = [split_rows(STRATA, {}, data_config("digits", folds=5, fold=fold)) for fold in range(5)]
    validated = np.concatenate([parts["val"] for parts in folds])
    assert sorted([*validated, *folds[0]["test"]]) == list(range(1000))
    for parts in folds:
        assert np.array_equal(parts["test"], folds[0]["test"])
        assert not set(parts["train"]) & set(parts["val"])
        assert np.bincount(STRATA[parts["val"]]) == pytest.approx([102, 51, 17], abs=1)


def test_an_ordered_split_holds_out_the_last_rows(data_config):
    parts = split_rows(STRATA, {}, data_config("digits", split="ordered", train_size=100))
    assert np.concatenate(list(parts.values())).tolist() == list(range(600, 1000))


@pytest.mark.parametrize("fold", range(3))
def test_ordered_folds_never_train_on_the_future(data_config, fold):
    parts = split_rows(STRATA, {}, data_config("digits", split="ordered", folds=3, fold=fold))
    assert parts["train"].max() < parts["val"].min() <= parts["val"].max() < parts["test"].min()


def test_train_size_thins_only_the_training_rows(data_config):
    whole, thin = (split_rows(STRATA, {}, data_config("digits", train_size=size)) for size in (None, 100))
    assert np.bincount(STRATA[thin["train"]]).tolist() == [60, 30, 10]
    assert set(thin["train"]) < set(whole["train"])
    assert np.array_equal(thin["val"], whole["val"])


def test_either_fraction_may_be_zero(load):
    dataset = load("digits", val_fraction=0.0, test_fraction=0.0)
    assert (len(dataset.train), dataset.val.x.shape, dataset.test.y.shape) == (1797, (0, 1, 8, 8), (0,))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"val_fraction": 0.6, "test_fraction": 0.6}, "Lower data.val_fraction"),
        ({"train_size": 701}, "more than the 700 training rows"),
        ({"folds": 900}, "data.folds=900 is too many"),
    ],
)
def test_impossible_splits_are_refused(data_config, keys, message):
    with pytest.raises(UserError, match=message):
        split_rows(STRATA, {}, data_config("digits", **keys))


def test_the_record_names_rows_by_their_place_in_the_file(table, customers, tmp_path):
    customers.loc[[0, 7], "y"] = None
    dataset = table(customers)
    write_split(dataset, tmp_path / "split.csv")
    record = pd.read_csv(tmp_path / "split.csv")
    assert sorted(record.row) == sorted(set(range(80)) - {0, 7})
    labels = np.array(["basic", "gold", "silver"])[dataset.test.y]
    assert customers.y.iloc[record.row[record.split == "test"]].tolist() == labels.tolist()
