"""A far value cannot wreck a result, and data without one is left alone."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chainrule
from chainrule import UserError
from chainrule.config.data import TableFormat
from chainrule.data import Preprocessor, is_changed_by
from chainrule.data.new_rows import prepared_batches
from chainrule.data.outliers import bounds

RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(2, 400)).round(4)
LINE = pd.DataFrame({"a": A, "b": B, "y": 3 * A + B})
HONEST = {
    "normal": lambda rng: rng.normal(40, 12, 1000),
    "lognormal": lambda rng: rng.lognormal(0, 2, 1000),
    "pareto": lambda rng: rng.pareto(1.5, 1000),
    "mostly zero": lambda rng: rng.lognormal(8, 1, 1000) * (rng.random(1000) < 0.1),
    "two clusters": lambda rng: rng.random(1000) + 1e6 * (rng.random(1000) < 0.2),
    "powers of ten": lambda rng: 10.0 ** rng.integers(-3, 3, 1000),
    "a rare flag": lambda rng: 500.0 * (rng.random(1000) < 0.01),
}


def new_features(preparation, rows):
    notes, features = [], Preprocessor.from_plain(preparation).features
    (((x,), _),) = prepared_batches(rows, [features], TableFormat(), (), notes)
    return x, "\n".join(notes)


@pytest.mark.parametrize("name", HONEST)
def test_honest_values_are_hardly_ever_far(name):
    damaged = 0
    for seed in range(100):
        values = HONEST[name](np.random.default_rng(seed))
        low, high = bounds(values[:700])
        damaged += not low <= values.min() <= values.max() <= high
    assert damaged <= 2


@pytest.mark.parametrize(
    ("usual", "far"),
    [
        (A, [1e9, -1e9]),
        (A, [999, 1e9, 2e9]),
        (A, [-999] * 300),
        (A[:20], [1e6]),
        (A, 1e9 * (5 + B[:30])),
        (np.arange(400) % 5, [99] * 40),
        (np.arange(400) % 2, [999_999_999]),
        (np.exp(2 * A), [1e9]),
        (np.r_[A, B + 1e4], [1e12]),
    ],
)
def test_far_values_fall_outside_and_no_others(usual, far):
    low, high = bounds(np.r_[usual, far].astype(float))
    assert low <= usual.min() and usual.max() <= high
    assert not any(low <= value <= high for value in far)


@given(st.lists(st.floats(-1e30, 1e30) | st.integers(0, 9).map(float), min_size=1, max_size=60))
def test_any_column_keeps_some_values(values):
    low, high = bounds(np.array(values))
    assert any(low <= value <= high for value in values)


@pytest.mark.parametrize("column", ["a", "y"])
@pytest.mark.parametrize("row", [5, 300, 390])
def test_one_far_cell_leaves_the_other_rows_as_they_were(table, column, row):
    clean, faulty = table(LINE, split="ordered"), LINE.copy()
    faulty.loc[row, column] = 999_999_999
    found = table(faulty, split="ordered")
    assert f"{column} (999999999 in row {row + 2})" in "\n".join(found.notes)
    assert (row in found.val.rows, row in found.test.rows) == (False, (row, column) == (390, "a"))
    assert (clean.fixes, found.fixes) == (set(), {"far_values"})
    for ours, theirs in ((found.train, clean.train), (found.val, clean.val), (found.test, clean.test)):
        assert np.abs(ours.x[:, 0]).max() < 5 and np.abs(ours.y).max() < 5
        others = ours.rows != row
        np.testing.assert_allclose(ours.x[others, 0], theirs.x[theirs.rows != row, 0], atol=0.03)
        np.testing.assert_allclose(ours.y[others], theirs.y[theirs.rows != row], atol=0.03)
    assert not table(faulty, split="ordered", keep_outliers=True).fixes


def test_a_shift_in_the_held_out_targets_is_not_hidden(table):
    shifted = LINE.assign(y=LINE.y + 1e4 * (LINE.index >= 340))
    assert len(table(shifted, split="ordered").test) == 60


def test_a_line_is_fitted_exactly_beside_a_far_cell_and_beyond_its_range():
    x = LINE[["a", "b"]].copy()
    x.loc[7], y = [1e9, 0], LINE.y.mask(LINE.index == 7, 0.0)
    grid = {"model": ["linear"], "optim": ["sgd"], "optim.lr": [0.05], "trainer.max_epochs": [30]}
    model = chainrule.fit(x, y, grid).best
    assert model.predict([{"a": 10, "b": -2}]) == pytest.approx([28], abs=0.05)


@pytest.mark.parametrize("shape", [(400, 2), (100, 4, 2), (50, 2, 2, 4)])
def test_arrays_have_far_values_too(load, tmp_path, shape):
    x = np.c_[A, B].reshape(shape)
    x.flat[0] = 1e12
    np.savez(tmp_path / "x.npz", x=x, y=np.arange(len(x)) % 2)
    dataset = load("arrays", path=tmp_path / "x.npz", split="ordered")
    assert dataset.train.x.flat[0] == 0 and dataset.train.x.std() == pytest.approx(1, abs=0.01)
    assert "Far values, taken as missing: x (1e+12 in index 0)" in dataset.notes
    assert "x (1e+12" in new_features(dataset.preparation, x[:2])[1]
    with pytest.raises(UserError, match=r"1e\+300, which is too large"):
        new_features(dataset.preparation, x[1:3] * 0 + 1e300)


@pytest.mark.parametrize("version", [1, 2])
def test_a_code_or_an_open_date_in_a_new_row_counts_as_missing(table, customers, version):
    preparation = table(customers[["visits", "joined", "y"]]).preparation
    if version == 1:
        columns = [
            {k: c[k] for k in c.keys() - {"low", "high", "capped"}}
            for c in preparation["features"]["columns"]
        ]
        preparation = {
            **preparation,
            "version": 1,
            "features": preparation["features"] | {"columns": columns},
        }
    x, said = new_features(preparation, [{"visits": 999_999_999, "joined": "9999-12-31"}])
    assert x[0, :2].tolist() == [0, 0] and np.abs(x).max() <= 1
    assert "visits (999999999 in row 1), joined (9999-12-31 in row 1)" in said


@pytest.mark.parametrize("other", [0.1 + 0.2, float(np.float32(0.3))])
def test_rounding_is_no_variation(table, load, tmp_path, other):
    frame = LINE.assign(rate=[0.3, other] * 200)
    assert "Left out: rate (constant)" in table(frame).notes
    frame.loc[:50, "rate"] = None
    assert np.abs(new_features(table(frame).preparation, [{"a": 0, "b": 0, "rate": 0.31}])[0]).max() < 1
    np.savez(tmp_path / "x.npz", x=np.c_[A, [0.3, other] * 200], y=B)
    assert np.abs(load("arrays", path=tmp_path / "x.npz").train.x[:, 1]).max() < 1e-6


def test_a_fix_applies_only_to_data_that_it_changes(compose, tmp_path):
    LINE.to_csv(tmp_path / "clean.csv")
    LINE.replace({A[0]: 1e9}).to_csv(tmp_path / "far.csv")
    configs = [
        compose("data=table", f"data.path='{tmp_path / n}.csv'", "data.target=y") for n in ("clean", "far")
    ]
    assert [is_changed_by("far_values", config) for config in configs] == [False, True]


def test_a_rare_category_is_not_called_unseen(table):
    frame = pd.DataFrame({"shop": [f"shop{row % 9}" for row in range(400)], "y": A})
    said = new_features(table(frame, max_categories=5, target_encoding=False).preparation, frame)[1]
    assert "rare or new category, beyond data.max_categories" in said and "unseen" not in said
    # With its mean target, a rare category is known to the model.
    assert not new_features(table(frame, max_categories=5).preparation, frame)[1]


def test_new_rows_keep_to_the_training_files_unit_and_lack_of_a_header(table, tmp_path):
    preparation = table(
        "".join(f"{'ab'[n % 2]},{60 + 3 * n} hp,{n % 7}\n" for n in range(40)), target="1", header_row=0
    ).preparation
    found = []
    for content in ("a,75 hp,3\n", "75,3\n"):
        (tmp_path / "new.csv").write_text(content)
        found.append(new_features(preparation, tmp_path / "new.csv")[0].tolist())
    assert found[0] == found[1]
    with pytest.raises(UserError, match="'75 kW' in row 1, which is not a number of hp"):
        new_features(preparation, [{"2": "75 kW", "3": 3}])
