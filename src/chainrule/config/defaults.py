"""The built-in options: the schema's defaults, and what the files in conf/ set on top of them."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from chainrule.config.check import check
from chainrule.config.keys import Section, flatten, option_names, replaced, sections
from chainrule.config.model import Resnet
from chainrule.config.schema import Config
from chainrule.errors import UserError, did_you_mean

_PACKAGE = Path(__file__).parents[1]
# Inside the package once installed; at the top of a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"

Tree = dict[str, Any]


def _defaults(section: type[Section]) -> Tree:
    return {name: field.default for name, field in section.model_fields.items() if not field.is_required()}


def shared_defaults() -> Tree:
    """The keys that every config has, whichever options it takes."""
    tree = _defaults(Config)
    for name, field in Config.model_fields.items():
        if options := [_defaults(section) for section in sections(field.annotation)]:
            tree[name] = {key: value for key, value in options[0].items() if all(key in o for o in options)}
    return {name: tree[name] for name in Config.model_fields}


def option_defaults(group: str, name: str) -> Tree:
    """The further keys of `group=name`."""
    options = sections(Config.model_fields[group].annotation)
    own = next((_defaults(section) for section in options if name in option_names(section)), {})
    return {key: value for key, value in own.items() if key not in shared_defaults()[group]}


@cache
def _option(group: str, name: str) -> tuple[Tree, Tree]:
    """What an option's file sets, by dotted key, and the options that it chooses in other groups."""
    files = {path.stem: path for path in (CONF / group).glob("*.yaml")}
    if name not in files:
        raise UserError(f"There is no {group}={name}. {did_you_mean(name, sorted(files))}")
    text = files[name].read_text(encoding="utf-8")
    content, keys, choices = yaml.safe_load(text) or {}, Tree(), Tree()
    for entry in content.pop("defaults", []):
        if isinstance(entry, dict):
            choices |= {key.removeprefix("override /"): option for key, option in entry.items()}
        elif entry != "_self_":
            keys |= _option(group, entry)[0]
    return keys | flatten(content if "@package _global_" in text else {group: content}), choices


@cache
def _groups() -> Tree:
    """Each group's default option, in the order in which they are merged."""
    entries = yaml.safe_load((CONF / "config.yaml").read_text(encoding="utf-8"))["defaults"]
    pairs = (pair for entry in entries if isinstance(entry, dict) for pair in entry.items())
    return {group: option for group, option in pairs if group in Config.model_fields}


def implied_options(values: Mapping[str, Any]) -> Tree:
    """`data=images` brings `model=resnet` or, with an encoder, `model=head`, unless keys ask for another.

    This cannot stand in conf/: Hydra has chosen the model by the time it reads the data's file.
    """
    if values.get("data") != "images" or values.keys() & {"model", "experiment"}:
        return {}
    if values.get("data.encoder") not in (None, "null"):
        return {"model": "head"}
    keys = {key.split(".")[1] for key in values if key.startswith("model.")}
    return {"model": "resnet"} if keys <= Resnet.model_fields.keys() - {"name"} else {}


def configure(values: Mapping[str, Any]) -> Config:
    """The config that Hydra composes from these groups' options and dotted keys, without Hydra."""
    values = {**implied_options(values), **values}
    given = {group: values[group] for group in _groups() if group in values}
    choices = _groups() | given
    for group in _groups():
        choices |= _option(group, str(choices[group]))[1] | given
    if (CONF / "recipe" / f"{choices['data']}-{choices['model']}.yaml").is_file():
        choices["recipe"] = f"{choices['data']}-{choices['model']}"
    keys = {key: value for group, name in choices.items() for key, value in _option(group, name)[0].items()}
    tree: Tree = {}
    for key, value in (keys | {key: value for key, value in values.items() if key not in given}).items():
        tree = replaced(tree, key, value)
    return check(tree)
