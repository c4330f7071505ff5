import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chainrule import UserError
from chainrule.data import write_split
from chainrule.data.splits import split_rows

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


@given(
    sizes=st.lists(st.integers(1, 80), min_size=5, max_size=30),
    split=st.sampled_from(["random", "ordered"]),
    seed=st.integers(0, 99),
)
def test_no_group_crosses_a_split_or_a_fold(data_config, sizes, split, seed):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    strata, validated = rng.integers(2, size=len(groups)), []
    for keys in [{}, *({"folds": 3, "fold": fold} for fold in range(3))]:
        parts = split_rows(strata, {}, data_config("digits", split=split, split_seed=seed, **keys), groups)
        members = [set(groups[rows]) for rows in parts.values()]
        assert all(members) and sum(map(len, members)) == len(set.union(*members))
        validated += parts["val"].tolist() * bool(keys)
    if split == "random":
        assert sorted([*validated, *parts["test"]]) == list(range(len(groups)))


def test_a_group_column_keeps_rows_together_and_is_no_input(table, customers, tmp_path):
    customers["patient"] = [f"P{row % 16}" for row in range(80)]
    dataset = table(customers, group="Patient")
    members = [set(customers.patient[part.rows]) for part in (dataset.train, dataset.val, dataset.test)]
    assert sorted(map(len, members)) == [2, 2, 12] and len(set.union(*members)) == 16
    assert "patient" not in str(dataset.preprocessor.features.names)
    with pytest.raises(UserError, match="too few different values"):
        table(customers, group="member")
    customers[:3].to_csv(tmp_path / "test.csv")
    with pytest.raises(UserError, match="patient in row 2 of the test rows is also in another file"):
        table(customers, group="patient", test_path=tmp_path / "test.csv")


@pytest.mark.parametrize("keys", [{}, {"folds": 3, "fold": 1}, {"ignore": "joined"}])
def test_a_time_column_orders_the_rows_and_no_time_is_cut(table, customers, keys):
    customers["joined"] = customers.joined.dt.to_period("M").dt.start_time
    dataset = table(customers, time="joined", **keys)
    train, val, test = (customers.joined[part.rows] for part in (dataset.train, dataset.val, dataset.test))
    assert train.max() < val.min() and val.max() < test.min()
    assert ("joined" in dataset.preprocessor.features.names) == ("ignore" not in keys)


def test_weights_have_a_mean_of_one_over_the_training_rows(table, customers):
    dataset = table(customers, weight="visits")
    for part in (dataset.train, dataset.test):
        expected = customers.visits[part.rows] / customers.visits[dataset.train.rows].mean()
        np.testing.assert_allclose(part.weights, expected, rtol=1e-6)
    assert dataset.train.weights.dtype == np.float32 and "visits" not in dataset.preprocessor.features.names


def test_a_log_target_goes_to_the_logarithm_and_back(table, customers):
    dataset = table(customers, target="visits", log_target=True)
    amounts, problem = customers.visits[dataset.train.rows].to_numpy()[:, None], dataset.problem
    logs = np.log(amounts)
    np.testing.assert_allclose(dataset.train.y, (logs - logs.mean()) / logs.std(), atol=1e-5)
    np.testing.assert_allclose(dataset.preprocessor.targets.to_own_units(dataset.train.y), amounts, rtol=1e-5)
    assert problem.log_target and problem.target_mean == pytest.approx([logs.mean()])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"weight": "amount"}, r"data\.weight: amount has (no value|a value below 0) in row"),
        ({"weight": "y"}, "not a target"),
        ({"time": "home_city"}, "holds categories"),
        ({"group": "visit"}, "Did you mean visits"),
        ({"target": "amount", "log_target": True}, r"above 0, and amount has -[\d.]+ in row"),
        ({"log_target": True}, "is for amounts"),
    ],
)
def test_unusable_roles_get_a_plain_message(table, customers, keys, message):
    with pytest.raises(UserError, match=message):
        table(customers, **keys)


def test_held_out_rows_that_repeat_a_training_row_are_counted(table, customers):
    assert not any("repeat" in note for note in table(customers).notes)
    dataset = table(pd.concat([customers, customers[:5]]), split="ordered")
    assert "Held-out rows that repeat a training row: 5 of 13 to test" in dataset.notes
