"""What makes two runs the same run, and what a run's folder is called."""

import hashlib
import json
import logging
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from chainrule.config.classes import import_named, named_code
from chainrule.config.keys import flatten
from chainrule.config.schema import INCIDENTAL, REPEATS, SAME_DATA, SHORTHANDS, Config
from chainrule.config.user_code import UserCode
from chainrule.data import encoder_digest, fingerprint, is_changed_by
from chainrule.errors import UserError
from chainrule.runs.checkpoint import checkpoint_path
from chainrule.runs.run import OUTDATED, Run

log = logging.getLogger(__name__)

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

# Each fix that changed results, by a name that never changes, with a test of whether it changes a config's.
# The test may read the data. A run that a fix applies to has a new identity, so it is trained again.
FIXES: dict[str, Callable[[Config], bool]] = {
    name: partial(is_changed_by, name)
    for name in ("far_values", "rounding", "serial_numbers", "labels", "units_and_times", "blank_images")
}

LABEL_KEYS = 4
LABEL_LENGTH = 80


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()


def decisive_keys(config: Config) -> dict[str, Any]:
    """The keys that decide a run's result, by their dotted names."""
    keys, changed = (flatten(config.model_dump(exclude_defaults=each), INCIDENTAL) for each in (False, True))
    return {
        key: value
        for key, value in keys.items()
        if (key in changed or key in _ALWAYS_HASHED) and key not in SHORTHANDS
    }


def dataset_key(run: Run) -> tuple[str, str | None]:
    return run.config.data.model_dump_json(), run.config.init_from


def one_for_each_dataset(runs: Iterable[Run]) -> list[Run]:
    return list({dataset_key(run): run for run in runs}.values())


def data_identity(keys: dict[str, Any], content: str) -> str:
    shared = {key: value for key, value in keys.items() if key.startswith("data.")}
    return digest([{key: shared[key] for key in shared.keys() - SAME_DATA - REPEATS}, content])


def _fixes_for(config: Config) -> list[str]:
    return sorted(name for name, applies in FIXES.items() if applies(config))


@dataclass(frozen=True)
class _Code:
    digests: list[str]
    once: list[str]  # a token that no later command shares, where the digests cannot tell all


KnownCode = dict[tuple[str, ...], _Code]  # by the names in a config; a command reads each once
_checked_code: set[str] = set()


def _code(run: Run, known: KnownCode) -> _Code:
    if (names := named_code(run.values)) not in known:
        import_named(names)
        decisive = [key for key in run.values if key not in INCIDENTAL]
        # Data counts by its content, and a callback that opens a file is mostly writing to it.
        computing = [key for key in decisive if key not in ("data", "callbacks")]
        unknown = UserCode(named_code(run.values, computing)).unknown
        digests = UserCode(named_code(run.values, decisive)).digests()
        known[names] = _Code(digests, [uuid.uuid4().hex] if unknown else [])
        _checked_code.add(digest(digests))
        if unknown:
            log.warning(
                "Your code depends on %s, which may have changed, so its runs are always new.", unknown
            )
    return known[names]


def identify(runs: Collection[Run], known: KnownCode) -> None:
    """Set each run's `identity`, `setting`, `data`, `code` and `fixes`. Each file is hashed once."""
    contents, encoders, weights = {}, {}, {}
    for run in one_for_each_dataset(runs):
        contents[dataset_key(run)] = fingerprint(run.config.data)
        encoders[dataset_key(run)] = encoder_digest(run.config.data)
        if (start := run.config.init_from) and start not in weights:
            weights[start] = hashlib.sha256(checkpoint_path(Path(start)).read_bytes()).hexdigest()
    for run in runs:
        config, content = run.config, contents[dataset_key(run)]
        code = _code(run, known)
        inputs, run.code = code.digests + code.once, digest(code.digests) if code.digests else ""
        inputs += [weights[config.init_from]] if config.init_from else []
        inputs += [encoders[dataset_key(run)]] if encoders[dataset_key(run)] else []
        keys, run.fixes = decisive_keys(config), _fixes_for(config)
        repeat = {key: keys.pop(key) for key in REPEATS}
        run.setting, run.data = digest([keys, content, inputs]), data_identity(keys, content)
        run.identity = digest([run.setting, repeat, *run.fixes])  # a fix may apply to some folds only


def require_same_data(runs: Iterable[Run]) -> None:
    if any(
        run.data != data_identity(decisive_keys(run.config), fingerprint(run.config.data)) for run in runs
    ):
        raise UserError("The data changed after the sweep began. Run the command again.")


def require_same_code(run: Run) -> None:
    """A worker or a cluster's task imports the user's code anew, perhaps hours after the command did."""
    if run.code and run.code not in _checked_code and run.code != digest(_code(run, {}).digests):
        raise UserError(
            "Your code is not as it was when the sweep began. Run the command again. "
            "Workers see what a module's file sets, and no value that was assigned to it later."
        )


def set_aside_if_outdated(records: Iterable[Run], current: Mapping[str, Run]) -> None:
    """Take out of the `current` runs' ranking the stored ones that predate a fix that applies to them."""
    on_data = {run.data: run for run in current.values()}
    for record in records:
        if record.identity not in current and record.data in on_data and not record.folder.is_symlink():
            paths = {key: on_data[record.data].value(key) for key in INCIDENTAL if key.startswith("data.")}
            known = {key.removeprefix("data."): path for key, path in paths.items() if path}  # today's
            config = record.config.model_copy(update={"data": record.config.data.model_copy(update=known)})
            try:
                missed = [name for name in _fixes_for(config) if name not in record.fixes]
            except (UserError, OSError):  # its data no longer reads as it did
                missed = [name for name in FIXES if name not in record.fixes]
            if missed:
                record.data = digest([record.data, "outdated"])
                record.note = f"{OUTDATED}: {', '.join(missed)}"
                record.write()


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
