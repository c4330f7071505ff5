"""From a composed config to a checked one, or to a line that says what is wrong with it."""

import difflib
import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from pydantic import ValidationError

from chainrule.config.keys import option_names, sections
from chainrule.config.schema import Config
from chainrule.errors import UserError, did_you_mean
from chainrule.problem import METRICS, TWO_CLASS_METRICS, objective_name

GROUPS = ("data", "model", "optim", "trainer", "cluster", "search", "experiment")
_SYNONYMS = {"epochs": "max_epochs", "learning_rate": "lr", "optimizer": "optim", "dataset": "data"}

_IN_LIGHTNING = {
    "ckpt_path": "The same command resumes a run, and init_from starts from its weights.",
    "logger": "TensorBoard's events and results.csv are always written.",
    "tags": "Use notes=...",
    "task_name": "Use name=...",
    "trainer.gradient_clip_val": "Use optim.clip_norm.",
    "trainer.fast_dev_run": "Use trainer.max_epochs=1 data.train_size=100.",
}


@cache
def _owners() -> dict[str, list[str]]:
    """Every key that any config may have, with the options of its group that have it."""
    owners: dict[str, list[str]] = {group: [] for group in GROUPS}
    for name, field in Config.model_fields.items():
        owners[name] = []
        for section in sections(field.annotation):
            for key in section.model_fields:
                owners.setdefault(f"{name}.{key}", []).extend(option_names(section))
    return owners


def unknown_key(key: str) -> UserError:
    owners, (group, _, last) = _owners(), key.rpartition(".")
    if owners.get(key):
        return UserError(
            f"{key} belongs to {group}={' or '.join(owners[key])}, and a run here has another {group}. "
            f"Leave the key out, or train each {group} in a command of its own under one name=..."
        )
    if group == "vars":
        return UserError(f"{key} is new, so add it with +{key}=...")
    if key == "experiment" or "@experiment" in key:
        return UserError("An experiment's file must begin with the line: # @package _global_")
    if key in _IN_LIGHTNING:
        return UserError(f"There is no key {key}. {_IN_LIGHTNING[key]}")
    if key in owners:
        return UserError(f"This config has no {key}. Add it with +{key}=...")
    elsewhere = [known for known in owners if known.rpartition(".")[2] == _SYNONYMS.get(last, last)]
    nearest = difflib.get_close_matches(key, elsewhere or owners, n=1, cutoff=0 if elsewhere else 0.6)
    hint = f"Did you mean {nearest[0]}?" if nearest else "See the keys with: chainrule train --help"
    return UserError(f"There is no key {key}. {hint}")


def _hint(key: str, value: Any, wanted: str) -> str:
    words = re.findall(r"'([^']+)'", wanted)
    if isinstance(value, str) and value.lower() == "none" and "none" not in words:
        return f"For no value, write {key}=null."
    if isinstance(value, str) and difflib.get_close_matches(value, words):
        return did_you_mean(value, words)
    if wanted == "a valid list":
        return f"Write '{key}=[{value}]', and a sweep of lists as '[1],[2,3]'."
    return ""


def _locate(tree: Any, location: tuple[int | str, ...]) -> tuple[str, Any]:
    """The key and value of a fault. Pydantic's location also names the members of unions."""
    path: list[str] = []
    for part in location:
        if isinstance(tree, dict) and part in tree and not (len(path) == 1 and part == tree.get("name")):
            tree = tree[part]
            path.append(str(part))
    return ".".join(path), tree


def _explain(tree: dict[str, Any], error: ValidationError) -> UserError:
    faults = error.errors()
    for fault in faults:
        if fault["type"] == "extra_forbidden":
            return unknown_key(_locate(tree, fault["loc"])[0])
    first = faults[0]
    key, value = _locate(tree, first["loc"])
    if first["type"] == "missing":
        return UserError(
            f"{f'{key}.' if key else ''}{first['loc'][-1]} is missing from the config. Give it a value."
        )
    if first["type"] == "value_error":
        return UserError(f"{first['ctx']['error']}.")
    # A key that takes several kinds of value has one fault for each.
    same = [fault for fault in faults if _locate(tree, fault["loc"])[0] == key]
    wanted = " or ".join(dict.fromkeys(re.sub(r"^\w+ should (be )?", "", fault["msg"]) for fault in same))
    shown = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
    return UserError(f"{key}={shown} is refused: expected {wanted}. {_hint(key, value, wanted)}".strip())


def _conflicts(config: Config) -> Iterator[str]:
    model, name = config.model, config.name
    if name is not None and (name in (".", "..") or not re.fullmatch(r"[^/\\:\x00-\x1f]{1,200}", name)):
        yield f"name={name!r} must be the name of one folder. To put the sweep elsewhere, set output_dir."
    units = {
        "model.activation": getattr(model, "activation", ""),
        "model.output_activation": model.output_activation,
    }
    units |= {
        f"model.layers.{i}": layer.get("function") for i, layer in enumerate(getattr(model, "layers", []))
    }
    for key, unit in units.items():
        if unit in ("step", "sign") and model.name != "threshold":
            yield (
                f"{key}={unit} has a slope of 0 wherever it has one, so gradient descent cannot train it. "
                "Use sigmoid or tanh, or model=perceptron or model=threshold."
            )
    if model.output_activation != "linear" and config.loss in ("cross_entropy", "binary_cross_entropy"):
        yield f"loss={config.loss} takes raw scores. Use model.output_activation=linear, or loss=quadratic."
    if model.name == "perceptron" and (config.loss != "auto" or model.output_activation != "linear"):
        yield "model=perceptron learns by its own rule. For another loss or output unit, use model=linear."


def check(tree: dict[str, Any]) -> Config:
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        raise _explain(tree, error) from None
    for conflict in _conflicts(config):
        raise UserError(conflict)
    if config.objective != "auto":  # whether it suits the task shows once the data is read
        ours = [name for names in (*METRICS.values(), TWO_CLASS_METRICS) for name in names]
        objective_name(config.objective, [*ours, *(tree.get("metrics") or ())])
    return config
