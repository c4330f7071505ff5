"""What makes two runs the same run, and what a run's folder is called."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chainrule.config.classes import import_named_classes
from chainrule.config.keys import flatten
from chainrule.config.schema import INCIDENTAL, REPEATS, SAME_DATA, Config
from chainrule.data import fingerprint
from chainrule.runs.checkpoint import checkpoint_path

# Format 1 hashed these keys at any value. A later key counts only where it is not neutral.
_FORMAT_1 = {
    "": "seed loss class_weights backprop",
    "augment.": "shift flip",
    "data.": "name task batch_size train_size val_fraction test_fraction split split_seed folds fold "
    "standardize gates rows draw_seed noise shape window image_size channels encoding separator header_row "
    "sheet decimal date_order missing not_missing target ignore categorical numeric max_categories",
    "model.": "name init init_scale input_dropout output_activation weights thresholds hidden activation "
    "dropout batch_norm tying channels kernels strides padding pool pooling layers",
    "optim.": "name lr momentum l1 l2 weight_decay max_norm clip_norm schedule step_epochs step_factor "
    "momentum_kind beta2 eps",
    "trainer.": "max_epochs patience monitor precision tf32",
}
_ALWAYS_HASHED = {section + key for section, keys in _FORMAT_1.items() for key in keys.split()}
LABEL_KEYS = 4
LABEL_LENGTH = 80


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()


def decisive_keys(config: Config) -> dict[str, Any]:
    """The keys that decide a run's result, by their dotted names."""
    keys, changed = (flatten(config.model_dump(exclude_defaults=each), INCIDENTAL) for each in (False, True))
    return {key: value for key, value in keys.items() if key in changed or key in _ALWAYS_HASHED}


@dataclass(frozen=True)
class Identity:
    run: str
    setting: str  # shared by the repeats of one config
    data: str  # shared by runs that may be ranked together
    content: str  # of the data's files


class Identifier:
    """Hashes each data set and each file once, however many runs name it."""

    def __init__(self) -> None:
        self._digests: dict[object, str] = {}

    def _of_file(self, path: Path) -> str:
        if path not in self._digests:
            self._digests[path] = hashlib.sha256(path.read_bytes()).hexdigest()
        return self._digests[path]

    def __call__(self, config: Config) -> Identity:
        source = config.data.model_dump_json()
        if source not in self._digests:
            self._digests[source] = fingerprint(config.data)
        content = self._digests[source]
        inputs = [hashlib.sha256(code).hexdigest() for code in import_named_classes(config)]
        if config.init_from:
            inputs.append(self._of_file(checkpoint_path(Path(config.init_from))))
        keys = decisive_keys(config)
        repeat = {key: keys.pop(key) for key in REPEATS}
        setting = digest([keys, content, inputs])
        data = {key: value for key, value in keys.items() if key.startswith("data.") and key not in SAME_DATA}
        return Identity(digest([setting, repeat]), setting, digest([data, content]), content)


def _spell(value: Any) -> str:
    if isinstance(value, list):
        return "x".join(map(_spell, value)) or "none"
    if isinstance(value, float):
        return f"{value:.6g}".replace("+", "")
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def label(values: Mapping[str, Any], varying: Collection[str]) -> str:
    """As in `dropout=0.2,lr=0.1,seed=3`. Where there are many keys, those that vary will do."""
    keys = [key for key in values if key in varying or not varying or len(values) <= LABEL_KEYS]
    pairs = sorted((key.rpartition(".")[2], _spell(values[key])) for key in keys)
    words = ["=".join(re.sub(r"[^A-Za-z0-9.-]+", "_", part).strip("._") for part in pair) for pair in pairs]
    while len(",".join(words)) > LABEL_LENGTH and len(words) > 1:
        words.remove(max(words, key=len))
    return ",".join(words)[:LABEL_LENGTH] or "default"


def folder_name(label: str, identity: str, taken: Collection[str]) -> str:
    """`taken` is in lower case, since some file systems ignore case."""
    names = (f"{label}-{identity[:digits]}" for digits in range(6, len(identity)))
    return next(name for name in names if name.lower() not in taken)
