import functools
import gzip
import hashlib
import http.server
import struct
import subprocess
import sys
import tarfile
import threading

import numpy as np
import pytest
from sklearn.datasets import load_digits

from chainrule import UserError
from chainrule.data import fingerprint, named


def write_idx_set(folder, packed):
    rng = np.random.default_rng(0)
    arrays = [
        rng.integers(0, 256, (60, 5, 4)),
        np.arange(60) % 3,
        rng.integers(0, 256, (9, 5, 4)),
        np.arange(9) % 3,
    ]
    folder.mkdir()
    for name, array in zip(named.IDX_NAMES, arrays, strict=True):
        content = (
            struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()
        )
        (folder / (f"{name}.gz" if packed else name)).write_bytes(
            gzip.compress(content) if packed else content
        )
    return arrays


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A server on this machine that stands in for MNIST's, and an empty cache."""
    folder = tmp_path / "served"
    write_idx_set(folder, packed=True)
    sums = [hashlib.md5((folder / f"{name}.gz").read_bytes()).hexdigest() for name in named.IDX_NAMES]
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setitem(named.RELEASES, "mnist", (f"http://127.0.0.1:{server.server_port}", sums))
        monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_digits_are_scikit_learns(load):
    dataset, digits = load("digits"), load_digits()
    assert len(dataset.train) == 1257
    np.testing.assert_array_equal(dataset.test.x[:, 0], digits.images[dataset.test.rows] / 16)
    np.testing.assert_array_equal(dataset.test.y, digits.target[dataset.test.rows])
    assert dataset.train.x.flags.writeable and dataset.train.x.flags.c_contiguous


def test_digits_load_without_heavy_libraries(data_config):
    script = (
        "import sys; from chainrule.config.data import Digits; from chainrule.data import load_dataset\n"
        f"load_dataset(Digits(**{data_config('digits').model_dump()}))\n"
        "print({'torch', 'sklearn', 'polars', 'PIL', 'pooch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_named_set_keeps_its_task(load):
    with pytest.raises(UserError, match="is for classification"):
        load("digits", task="regression")


@pytest.mark.parametrize("packed", [False, True])
def test_idx_files_keep_their_bytes_and_their_test_set(load, tmp_path, packed):
    train_x, train_y, test_x, _ = write_idx_set(tmp_path / "set", packed)
    dataset = load("mnist", root=tmp_path / "set")
    assert (dataset.train.x.dtype, dataset.problem.pixel_scale) == (np.uint8, (1 / 255,))
    np.testing.assert_array_equal(dataset.test.x[:, 0], test_x)
    np.testing.assert_array_equal(dataset.val.x[:, 0], train_x[dataset.val.rows])
    np.testing.assert_array_equal(dataset.val.y, train_y[dataset.val.rows])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kept_bytes", [0, 6, 500])
def test_a_truncated_idx_file_is_named(load, tmp_path, packed, kept_bytes):
    write_idx_set(tmp_path / "set", packed)
    (path,) = (tmp_path / "set").glob("train-images*")
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(UserError, match=r"train-images.* is damaged or cut short"):
        load("mnist", root=tmp_path / "set")


def test_a_download_happens_once_and_matches_the_unpacked_files(data_config, mirror, tmp_path):
    downloaded = fingerprint(data_config("mnist"))
    for path in mirror.iterdir():
        path.unlink()
    assert fingerprint(data_config("mnist")) == downloaded
    write_idx_set(tmp_path / "own", packed=False)
    own = data_config("mnist", root=tmp_path / "own")
    assert fingerprint(own) == downloaded
    path = tmp_path / "own" / named.IDX_NAMES[0]
    path.write_bytes(path.read_bytes()[:-2] + b"ab")
    assert fingerprint(own) != downloaded


def test_a_bad_download_is_refused_and_not_cached(load, mirror, tmp_path):
    (mirror / f"{named.IDX_NAMES[0]}.gz").write_bytes(b"something else")
    with pytest.raises(UserError, match="checksum is wrong"):
        load("mnist")
    assert not list((tmp_path / "cache").rglob("*.gz"))
    (mirror / f"{named.IDX_NAMES[0]}.gz").unlink()
    with pytest.raises(UserError, match=r"Could not download .* data\.root"):
        load("mnist")


@pytest.mark.parametrize(("name", "folder"), [("mnist", "mnist"), ("fashion_mnist", "fashion-mnist")])
def test_the_real_sets(load, shared_data, name, folder):
    dataset = load(name, root=shared_data(folder), val_fraction=0.0333333, train_size=10_000)
    assert [part.x.shape for part in (dataset.train, dataset.val, dataset.test)] == [
        (rows, 1, 28, 28) for rows in (10_000, 2_000, 10_000)
    ]
    assert dataset.test.y[:5].tolist() == {"mnist": [7, 2, 1, 0, 4], "fashion_mnist": [9, 2, 1, 1, 6]}[name]


def test_cifar_batches_packed_or_not(load, tmp_path, assert_same):
    rng, folder = np.random.default_rng(0), tmp_path / "cifar-10-batches-bin"
    folder.mkdir()
    for name in named.BATCHES:
        records = np.column_stack([np.arange(10), rng.integers(0, 256, (10, 3072))]).astype(np.uint8)
        (folder / name).write_bytes(records.tobytes())
    dataset = load("cifar10", root=tmp_path)
    assert dataset.test.x[4, 1, 2, 3] == records[4, 1 + 1024 + 2 * 32 + 3]
    features = (
        dataset.train.x.transpose(0, 2, 3, 1) * dataset.problem.pixel_scale + dataset.problem.pixel_shift
    )
    np.testing.assert_allclose(
        [features.mean((0, 1, 2)), features.std((0, 1, 2))], [[0] * 3, [1] * 3], atol=1e-9
    )

    with tarfile.open(tmp_path / named.ARCHIVE, "w:gz") as archive:
        archive.add(folder, folder.name)
    assert_same(load("cifar10", root=tmp_path), dataset)
    (folder / "test_batch.bin").write_bytes(records.tobytes()[:-1])
    with pytest.raises(UserError, match=r"test_batch\.bin is damaged"):
        load("cifar10", root=folder)


def test_the_task_is_described_in_one_line(digits):
    assert digits.notes[1].startswith("Task: classification of label, 10 classes: 0 (178), 1 (182)")
    assert max(map(len, digits.notes)) <= 100
