import sys

import numpy as np
import pytest
import torch

import chainrule
from chainrule import UserError
from chainrule.data import fingerprint, load_dataset, release_datasets

SETS = """
import numpy as np, torch
from PIL import Image

class Blobs(torch.utils.data.Dataset):
    reads = 0
    def __init__(self, rows=60, fault=None):
        self.rows, self.fault = rows, fault
    def __len__(self):
        return self.rows
    def __getitem__(self, index):
        Blobs.reads += 1
        if index == 7 and self.fault:
            items = {"bare": torch.zeros(3), "wide": (torch.zeros(4), 0)}
            return items[self.fault]
        return torch.randn(3) + 9 * (index % 2), index % 2

class Tokens(torch.utils.data.TensorDataset):
    def __init__(self):
        tokens = torch.arange(400).reshape(200, 2) % 7
        tokens[50, 0] = 30_000  # a rare word
        super().__init__(tokens, torch.arange(200) % 2)

class Shades(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((Image.new("RGB", (5, 4), (n, 0, 0)), "ab"[n % 2]) for n in range(20))
"""


@pytest.fixture
def sets(tmp_path, monkeypatch):
    (tmp_path / "own_sets.py").write_text(SETS)
    monkeypatch.chdir(tmp_path)
    yield (
        lambda name, *keys: (
            chainrule.compose("data=dataset", f"data.source._target_=own_sets.{name}", *keys)[0].data
        )
    )
    sys.modules.pop("own_sets", None)


def test_a_dataset_is_read_once_for_a_sweep_and_not_needed_to_predict(sets, train, sweep):
    keys = "data=dataset", "data.source._target_=own_sets.Blobs", "logging.figures=false", "seed=0,1"
    assert train(*keys, "trainer.max_epochs=5")["val/acc"].min() == 1
    assert sys.modules.pop("own_sets").Blobs.reads == 60
    assert chainrule.load(sweep).predict([[0, 0, 0], [9, 9, 9]]).tolist() == [0, 1]


def test_a_dataset_is_known_by_its_content(sets):
    config, state = sets("Blobs"), torch.get_rng_state()
    first = fingerprint(config)
    assert torch.equal(torch.get_rng_state(), state)
    release_datasets()
    assert fingerprint(config) == first != fingerprint(sets("Blobs", "+data.source.rows=61"))
    release_datasets()
    sys.modules["own_sets"].Blobs.__len__ = lambda self: 30
    assert fingerprint(config) != first


def test_pictures_from_a_stream_stay_bytes(sets):
    dataset = load_dataset(sets("Shades"))
    assert (dataset.train.x.dtype, dataset.problem.input_shape) == (np.uint8, (3, 4, 5))
    np.testing.assert_array_equal(dataset.train.x[:, 0, 0, 0], dataset.train.rows)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("absent", r"raised KeyError in line 15 of own_sets\.py"),
        ("bare", "Item 7 of own_sets.Blobs is not a pair"),
        ("wide", r"Item 7 .* has shape \(4,\)"),
    ],
)
def test_a_fault_in_the_users_code_is_named(sets, fault, message):
    with pytest.raises(UserError, match=message):
        load_dataset(sets("Blobs", f"+data.source.fault='{fault}'"))


def test_indices_reach_an_embedding_as_they_are(sets):
    dataset = load_dataset(sets("Tokens"))
    tokens = sys.modules["own_sets"].Tokens().tensors[0]
    for split in (dataset.train, dataset.val, dataset.test):
        np.testing.assert_array_equal(split.x, tokens[split.rows.tolist()])
