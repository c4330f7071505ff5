import os

import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

from chainrule import UserError
from chainrule.data import arrays as source
from chainrule.data import data_label, fingerprint

RNG = np.random.default_rng(0)
X, Y = RNG.normal(5, 3, (60, 4)), np.arange(60) % 3


@pytest.fixture
def arrays(load, tmp_path):
    def save_and_load(keys=None, **content):
        np.savez(tmp_path / "data.npz", **content)
        return load("arrays", path=tmp_path / "data.npz", **keys or {})

    return save_and_load


def test_standardising_is_fitted_on_the_training_rows(arrays):
    x = np.column_stack([X, np.full(60, 0.1), 1e9 + X[:, 0]])
    dataset = arrays(x=x, y=Y)
    expected = StandardScaler().fit(x[dataset.train.rows]).transform(x[dataset.test.rows])
    np.testing.assert_allclose(dataset.test.x, expected, atol=1e-6)
    x[np.concatenate([dataset.val.rows, dataset.test.rows])] = 1e6
    assert arrays(x=x, y=Y).preparation == dataset.preparation


def test_standardising_can_be_turned_off(arrays):
    dataset = arrays({"standardize": False}, x=X, y=Y)
    np.testing.assert_array_equal(dataset.train.x, X[dataset.train.rows].astype(np.float32))


@pytest.mark.parametrize(
    ("y", "task", "outputs"),
    [
        (np.array([3, 7])[Y % 2], "classification", 2),
        (np.array(["a", "b", "c"])[Y], "classification", 3),
        (Y > 0, "classification", 2),
        (Y.astype(float)[:, None], "classification", 3),
        (np.arange(60) % 25, "classification", 25),
        (np.eye(3)[Y], "classification", 3),
        (X > 5, "multilabel", 4),
        (X[:, 0], "regression", 1),
        ((X[:, 0] * 1000).astype(int), "regression", 1),
        (X[:, :2], "regression", 2),
    ],
)
def test_the_task_is_inferred(arrays, y, task, outputs):
    problem = arrays(x=X, y=y).problem
    assert (problem.task, problem.outputs) == (task, outputs)


def test_regression_targets_are_standardised(arrays):
    dataset = arrays(x=X, y=X[:, :2] * 100)
    np.testing.assert_allclose(dataset.train.y.std(axis=0), 1, rtol=1e-5)
    np.testing.assert_allclose(dataset.problem.target_scale, X[dataset.train.rows, :2].std(axis=0) * 100)


def test_given_parts_are_kept(arrays):
    parts = {"train": slice(40), "val": slice(40, 45), "test": slice(45, 60)}
    content = {f"{name}_{part}": a[rows] for part, rows in parts.items() for name, a in (("X", X), ("y", Y))}
    dataset = arrays(**content)
    assert [part.y.tolist() for part in (dataset.train, dataset.val, dataset.test)] == [
        Y[rows].tolist() for rows in parts.values()
    ]
    with pytest.raises(UserError, match="brings its own"):
        arrays({"folds": 3}, **content)


def test_bytes_stay_images(arrays):
    dataset = arrays(x=RNG.integers(0, 256, (60, 6, 5), np.uint8), y=Y)
    assert (dataset.train.x.dtype, dataset.problem.input_shape) == (np.uint8, (1, 6, 5))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": X.astype(object), "y": Y}, "holds Python objects"),
        ({"x": X, "y": Y[:50]}, r"shape \(60, 4\) and y has \(50,\)"),
        ({"x": np.where(np.arange(60)[:, None] == 17, np.inf, X), "y": Y}, "infinity at index 17"),
        ({"x": X, "y": Y * 0}, "Every row has the same y"),
        ({"x": X[:0], "y": Y[:0]}, "needs rows"),
        ({"x": X.astype(str), "y": Y}, "not numbers"),
        ({"inputs": X, "y": Y}, "no array x, only inputs, y"),
        ({"x": np.zeros((60, 8, 8, 3)), "y": Y}, "channels last"),
        ({"x_train": X, "y_train": Y, "x_test": X[:, :3], "y_test": Y}, "do not match"),
    ],
)
def test_faulty_arrays_get_a_plain_message(arrays, content, message):
    with pytest.raises(UserError, match=message):
        arrays(**content)


def test_a_truncated_archive_is_named(load, tmp_path):
    np.savez(path := tmp_path / "data.npz", x=X, y=Y)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="damaged or cut short"):
        load("arrays", path=path)


def test_arrays_that_cannot_fit_are_refused_unread(arrays, monkeypatch):
    monkeypatch.setattr("chainrule.memory.host_memory", lambda: 1000)
    monkeypatch.delattr("chainrule.data.arrays.StoredArray.read")
    with pytest.raises(UserError, match="would need"):
        arrays(x=X, y=Y)


def test_a_file_is_read_once_until_it_changes(load, tmp_path, monkeypatch):
    reads, read = [], source.read
    monkeypatch.setattr(source, "read", lambda config: reads.append(config) or read(config))
    np.savez(path := tmp_path / "data.npz", x=X, y=Y)
    for keys in ({}, {"split_seed": 1}, {"folds": 3, "fold": 2}, {"batch_size": 7}):
        load("arrays", path=path, **keys)
    assert len(reads) == 1
    np.savez(path, x=X[:30], y=Y[:30])
    assert len(load("arrays", path=path).train) == 22


def test_the_fingerprint_follows_content_and_not_place(data_config, tmp_path):
    np.savez(first := tmp_path / "first.npz", x=X, y=Y)
    (copy := tmp_path / "copy.npz").write_bytes(first.read_bytes())
    os.utime(copy, (0, 0))
    np.savez(other := tmp_path / "other.npz", x=X + 1, y=Y)
    extras = [{}, {"val_path": other}, {"test_path": other}, {"path": other}]
    digests = [fingerprint(data_config("arrays", **{"path": first} | keys)) for keys in extras]
    assert len(set(digests)) == 4
    assert fingerprint(data_config("arrays", path=copy)) == digests[0]


def test_the_label_is_the_files_stem(data_config):
    assert data_label(data_config("table", path="some/yeast.csv.gz")) == "yeast"
    assert data_label(data_config("mnist")) == "mnist"
