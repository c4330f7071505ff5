"""What a table's columns are taken for, and the features and targets that they become."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from chainrule import UserError, cli


def columns(dataset):
    return {column["name"]: column for column in dataset.preparation["features"]["columns"]}


def test_features_match_scikit_learns(table, customers):
    dataset = table(customers, ignore=["joined", "home*"])
    oracle = make_column_transformer(
        (make_pipeline(StandardScaler(), SimpleImputer()), ["amount"]),
        (
            make_pipeline(SimpleImputer(add_indicator=True), make_column_transformer(("passthrough", [1]))),
            ["amount"],
        ),
        (StandardScaler(), ["visits"]),
        (OneHotEncoder(), ["zip"]),
        (StandardScaler(), ["member"]),
    ).fit(customers.iloc[dataset.train.rows])
    for part in (dataset.train, dataset.test):
        np.testing.assert_allclose(part.x, oracle.transform(customers.iloc[part.rows]), atol=1e-6)


def test_held_out_rows_do_not_touch_the_preparation(table, customers):
    customers["constant"] = 1.0
    dataset = table(customers)
    held_out = np.concatenate([dataset.val.rows, dataset.test.rows])
    changes = {"amount": 1e7, "visits": None, "home_city": "Oslo", "constant": 2.0, "joined": "1999-01-01"}
    for name, value in changes.items():
        customers.loc[held_out, name] = value
    changed = table(customers)
    assert changed.preparation == dataset.preparation
    assert json.dumps(changed.preparation)
    np.testing.assert_array_equal(changed.train.x, dataset.train.x)


def test_notes_say_what_was_understood(table, customers):
    rng = np.random.default_rng(0)
    customers = customers.assign(
        n=range(1, 81),
        customer_id=rng.integers(10**9, size=80),
        token=[f"K{value}" for value in rng.integers(10**9, size=80)],
        remark=[f"call number {row} went well" for row in range(80)],
        country="PE",
        fax=None,
    )
    customers.loc[[1, 2], "y"] = None
    notes = "\n".join(table(customers).notes)
    for expected in (
        "Rows: 54 to train, 12 to validate, 12 to test",
        "classification of y, 3 classes: basic",
        "Booleans: member",
        "Dates: joined",
        "zip (3)",
        "n (row number), customer_id (ID), token (ID), remark (free text), country (constant), fax (empty)",
        "2 rows with no target",
    ):
        assert expected in notes


def test_keys_overrule_what_a_column_is_taken_for(table, customers):
    customers["year"] = range(1940, 2020)
    found = columns(table(customers, numeric=["year", "zip"], categorical="visits", max_categories=5))
    assert (found["year"]["kind"], found["zip"]["kind"], len(found["visits"]["categories"])) == (
        "number",
        "number",
        5,
    )


@pytest.mark.parametrize("batch", [7, 1000])
@pytest.mark.parametrize("cell", ["#DIV/0!", "12 kg", "kg", "5%", "1.2.3"])
def test_a_stray_cell_is_named_with_its_row(table, customers, assert_same, monkeypatch, cell, batch):
    monkeypatch.setattr("chainrule.data.tables.formats.batch_rows", lambda width: batch)
    faulty = customers.astype({"amount": object})
    faulty.loc[41, "amount"] = cell
    with pytest.raises(UserError, match=rf"Column amount .* has '{cell}' in row 43"):
        table(faulty)
    assert_same(table(faulty, missing=cell), table(customers))


@pytest.mark.parametrize(
    ("name", "spell", "message"),
    [
        ("visits", lambda v: f"{v} kg" if v > 500 else f"{v} g", "g' in row .*, which is not a number of kg"),
        ("visits", lambda v: v if v > 3000 else f"<{v}", "'<.*' in row"),
        ("visits", lambda v: "#N/V" if v % 2 else v, "'#N/V' in row"),
        ("visits", lambda v: v if v > 500 else "-inf", "'-inf' in row .* infinite"),
        ("joined", lambda v: "2023-02-30" if v.day == 13 else v, "'2023-02-30' in row .* not a date"),
    ],
)
def test_amounts_do_not_slip_into_categories(table, customers, name, spell, message):
    with pytest.raises(UserError, match=message):
        table(customers.assign(**{name: customers[name].astype(object).map(spell)}))


def test_codes_keep_their_zeros_even_if_those_come_late(table, customers, monkeypatch):
    monkeypatch.setattr("chainrule.data.tables.formats.batch_rows", lambda width: 7)
    dataset = table(customers.sort_values("zip", ascending=False))
    assert columns(dataset)["zip"]["categories"] == ["02116", "10001", "94110"]


@pytest.mark.parametrize("values", [["AA", "Aa", "aa"], ["f", "n"], ["-", "A+", "none"], ["1st", "2nd", "3"]])
def test_short_categories_stay_apart(table, customers, values):
    assert columns(table(customers.assign(zip=(values * 40)[:80])))["zip"]["categories"] == values


def test_a_lone_input_that_counts_up_is_kept(table):
    assert table(pd.DataFrame({"x": range(50), "y": np.arange(50) / 3})).problem.input_shape == (1,)


def test_a_number_may_stand_for_missing(table, customers, assert_same):
    assert_same(table(customers.fillna({"amount": -999}), missing=[-999]), table(customers))


def test_a_dates_features_repeat_with_its_cycles(table):
    days = pd.date_range("2020-01-01", periods=800)
    dataset = table(
        pd.DataFrame({"when": days, "y": np.arange(800) % 7}), val_fraction=0.0, test_fraction=0.0
    )
    assert columns(dataset)["when"]["cycles"] == ["year", "week"]
    x = dataset.train.x
    np.testing.assert_allclose(x[7:, 3:], x[:-7, 3:], atol=1e-6)
    np.testing.assert_allclose(x[365:, 1:3], x[:-365, 1:3], atol=0.01)


def test_a_narrow_spread_keeps_its_precision(table, customers):
    exact = table(customers)
    narrow = table(customers.assign(visits=40.7 + customers.visits * 1e-9))
    np.testing.assert_allclose(narrow.train.x, exact.train.x, atol=1e-5)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["7", "3"], ["3", "7"]),
        (["10", "9", "-1"], ["-1", "9", "10"]),
        (["TRUE", "FALSE"], ["FALSE", "TRUE"]),
        (["02", "01", "10"], ["01", "02", "10"]),
        (["yes", "none"], ["none", "yes"]),
        (["Yes", "No", "None"], ["No", "None", "Yes"]),
        (["None", "Mild", "-"], ["-", "Mild", "None"]),
    ],
)
def test_labels_stay_as_they_were_written(table, customers, cells, labels):
    customers["y"] = (cells * 40)[:80]
    dataset = table(customers)
    assert dataset.preparation["targets"]["labels"] == [labels]
    assert np.array(labels)[dataset.train.y].tolist() == customers.y[dataset.train.rows].tolist()


def test_a_usual_word_for_missing_can_be_a_label(table, customers):
    assert table(customers.replace("gold", "NA"), not_missing="NA").problem.outputs == 3


@pytest.mark.parametrize(
    ("keys", "task", "outputs"),
    [
        ({"target": "visits"}, "regression", 1),
        ({"target": ["visits", "amount"]}, "regression", 2),
        ({"target": "stars"}, "classification", 5),
        ({"target": "stars", "task": "regression"}, "regression", 1),
        ({"target": "TAG*"}, "multilabel", 3),
    ],
)
def test_the_task_is_inferred(table, customers, keys, task, outputs):
    tags = {"tag_a": customers.member, "tag_b": np.arange(80) % 2, "tag_never": 0}
    problem = table(customers.assign(stars=np.arange(80) % 5, **tags), **keys).problem
    assert (problem.task, problem.outputs) == (task, outputs)


def test_a_class_with_one_row_trains_and_is_noted(table, customers):
    customers.loc[9, "y"] = "platinum"
    dataset = table(customers)
    assert 9 in dataset.train.rows
    assert "Classes with a single training row: platinum" in dataset.notes


@pytest.mark.parametrize(
    ("y", "keys", "message"),
    [
        ("gold", {}, "Every row has the same y, 'gold'"),
        (1, {}, "Every row has the same y"),
        ([f"name {row}" for row in range(80)], {}, "too many to be classes"),
        (["a", "b"] * 40, {"task": "regression"}, "'a' in row 2, which is not a number"),
        (["a", "b"] * 40, {"target": ["y", "visits"]}, "Several targets must all be numbers"),
        (["a", "b"] * 40, {"target": "vists"}, "Did you mean visits"),
        (["a", "b"] * 40, {"target": None}, r"data\.target.* has amount, visits"),
        (["a", "b"] * 40, {"ignore": ["*i*", "amount", "member"]}, "No column is left"),
    ],
)
def test_unusable_targets_get_a_plain_message(table, customers, y, keys, message):
    with pytest.raises(UserError, match=message):
        table(customers.assign(y=y), **keys)


def test_own_parts_are_matched_by_name(table, customers, assert_same, tmp_path):
    expected = table(customers, split="ordered")
    customers[56:68].iloc[:, ::-1].to_csv(tmp_path / "val.csv", sep=";", decimal=",")
    customers[68:].rename(columns=str.title).to_csv(tmp_path / "test.csv")
    dataset = table(customers[:56], val_path=tmp_path / "val.csv", test_path=tmp_path / "test.csv")
    for found, part in ((dataset.val, expected.val), (dataset.test, expected.test)):
        np.testing.assert_array_equal(found.x, part.x)
        np.testing.assert_array_equal(found.y, part.y)
    customers.drop(columns="zip").to_csv(tmp_path / "test.csv")
    with pytest.raises(UserError, match=r"test\.csv has no column zip"):
        table(customers, test_path=tmp_path / "test.csv")


def test_none_can_be_a_label_among_numbers(table, customers):
    assert table(customers.assign(y=(["1", "2", "none"] * 40)[:80]), not_missing="none").problem.outputs == 3


def test_a_last_row_that_repeats_one_value_is_not_totals(table):
    dataset = table(
        "firm,flag,y\nShell,1,a\n" + "Shell,0,a\nEni,0,b\n" * 9 + "Total,1,b\n", test_fraction=0.0
    )
    assert len(dataset.train) + len(dataset.val) == 20


def test_whole_labels_beyond_a_floats_digits_stay_apart(table):
    labels = [str(2**53 + step) for step in range(3)]
    dataset = table("x,y\n" + "".join(f"{row / 7},{labels[row % 3]}\n" for row in range(30)))
    assert dataset.preparation["targets"]["labels"] == [labels]


def test_a_held_out_file_keeps_to_the_percentages_of_the_training_file(table, tmp_path):
    (tmp_path / "test.csv").write_text("rate,y\n5,a\n")
    with pytest.raises(UserError, match="'5' in row 2, where the training rows have percentages"):
        table("rate,y\n" + "5%,a\n7%,b\n" * 10, test_path=tmp_path / "test.csv")


@pytest.mark.parametrize("unit", [" hp", "hp", " km/h", " sq ft", " m2", "°C", " years"])
def test_one_unit_throughout_is_dropped(table, customers, assert_same, unit):
    assert_same(table(customers.assign(visits=customers.visits.astype(str) + unit)), table(customers))


@pytest.mark.parametrize("word", ["sliding", "5more", "6+"])
def test_a_word_among_a_few_numbers_makes_categories(table, customers, word):
    doors = [word if row in (9, 10, 11) else 2 + row % 4 for row in range(80)]
    assert columns(table(customers.assign(zip=doors)))["zip"]["categories"] == ["2", "3", "4", "5", word]


@pytest.mark.parametrize("layout", ["%H:%M", "%H:%M:%S", "%I:%M %p", "%Y%m%dT%H%M%S", "%Y%m%dT%H%MZ"])
def test_times_give_the_time_of_day(table, layout):
    minutes = np.random.default_rng(0).integers(0, 5 * 1440, 80)
    when = (pd.Timestamp("2014-10-13") + pd.to_timedelta(minutes, "min")).strftime(layout)
    dataset = table(pd.DataFrame({"when": when, "y": minutes % 2}))
    assert columns(dataset)["when"]["cycles"] == ["day"]
    expected = np.sin(2 * np.pi * minutes[dataset.train.rows] / 1440)
    np.testing.assert_allclose(dataset.train.x[:, 1], expected, atol=1e-6)


def test_durations_are_not_clock_times(table, customers):
    found = columns(table(customers.assign(zip=[f"{10 + row % 15}:30" for row in range(80)])))
    assert found["zip"]["kind"] == "category"


@pytest.mark.parametrize(
    ("cells", "outputs"),
    [
        (["1.1", "1.10", "1.2"] * 20, 3),
        (["1.1", "1.10"] * 30, 2),
        (["1", "1.0", "2"] * 20, 3),
        (["1e1", "10", "2E1", "20"] * 15, 4),
        (["1", "01", "2", "3", "4", "5"] * 10, 6),
        (["0", "1"] * 15 + ["0.0", "1.0"] * 15, 2),
        (["7", "8"] * 29 + ["007", "8"], 2),
    ],
)
@pytest.mark.parametrize("task", ["auto", "classification"])
def test_labels_that_are_equal_as_numbers_stay_apart_if_both_recur(table, cells, outputs, task):
    problem = table(pd.DataFrame({"x": np.arange(60) / 7, "y": cells}), task=task).problem
    is_text = task == "classification" and "007" in cells  # as categories, 007 is not 7
    assert (problem.task, problem.outputs) == ("classification", outputs + is_text)


def test_a_column_that_gives_the_target_away_is_named(table):
    rng = np.random.default_rng(0)
    serial, y = 50_000 + np.cumsum(rng.integers(1, 6, 300)), np.repeat(["a", "b", "c"], 100)
    frame = pd.DataFrame(
        {"record_no": serial, "noise": rng.random(300), "flag": rng.random(300) < 0.5, "y": y}
    )
    notes = "\n".join(table(frame).notes)
    assert "Left out: record_no (serial number)" in notes and "away" not in notes
    frame = frame.rename(columns={"record_no": "ticket"}).assign(
        desk=[f"{c}{n % 6}" for n, c in enumerate(y)]
    )
    assert "Gives the target away on its own: ticket, desk." in "\n".join(table(frame).notes)
    assert "on its own: ticket." in "\n".join(table(frame.assign(y=np.log(serial), desk=0)).notes)


def test_every_column_can_be_listed(customers, tmp_path, capsys):
    customers.assign(n=range(80), w=2.0).to_csv(tmp_path / "t.csv", index=False)
    keys = (
        "data=table",
        f"data.path={tmp_path / 't.csv'}",
        "data.target=y",
        "data.ignore=zip",
        "data.weight=w",
    )
    assert cli.run(["columns", *keys]) == 0
    listing = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert list(listing) == [*customers, "n", "w"]
    assert [listing[name] for name in ("visits", "zip", "y", "n", "w")] == [
        "number",
        "ignored",
        "target",
        "left out (row number)",
        "weight",
    ]


def test_many_rows_without_a_class_point_to_the_key_that_keeps_na(table, customers):
    customers.loc[:19, "y"] = "NA"
    assert "20 rows with no target (if NA is a class, set data.not_missing=NA)" in "\n".join(
        table(customers).notes
    )
    assert "4 classes" in "\n".join(table(customers, not_missing="NA").notes)
