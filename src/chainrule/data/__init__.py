"""From a `data` config, or from rows in memory, to arrays that are ready to train on. No torch here."""

from chainrule.data.dataset import Dataset, Examples, Split, write_split
from chainrule.data.in_memory import datasets_in_memory, examples_in_memory, is_table, store_in_memory
from chainrule.data.loading import (
    data_label,
    dataset_for,
    encoder_digest,
    fingerprint,
    is_changed_by,
    load_dataset,
    release_datasets,
)
from chainrule.data.prepare import prepare_dataset
from chainrule.data.preprocessor import Preprocessor, Scaled
from chainrule.data.targets import Targets

__all__ = [
    "Dataset",
    "Examples",
    "Preprocessor",
    "Scaled",
    "Split",
    "Targets",
    "data_label",
    "dataset_for",
    "datasets_in_memory",
    "encoder_digest",
    "examples_in_memory",
    "fingerprint",
    "is_changed_by",
    "is_table",
    "load_dataset",
    "prepare_dataset",
    "release_datasets",
    "store_in_memory",
    "write_split",
]
