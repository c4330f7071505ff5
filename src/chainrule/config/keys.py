"""Keys: the base of every section, the kinds of value they hold, and the role that each plays in a sweep."""

from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    """A field's default is its key's *neutral value*: what runs did before the key existed.

    A neutral key stays out of a run's identity, and a stored file that lacks it is read with it. So a
    default never changes here. A data set or a model that needs another value sets it in conf/.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


class Role(Enum):
    PER_RUN = auto()  # may differ between the runs of one stack
    INCIDENTAL = auto()  # says where or how to run, and is no part of a run's identity
    REPEAT = auto()  # runs that differ only in these repeat one config, and are averaged
    SAME_DATA = auto()  # runs that differ in this `data` key still answer one question, and rank together
    SHORTHAND = auto()  # another way to write other keys, which alone enter the identity
    VERBATIM = auto()  # a path or a name, which the command takes as it stands


T = TypeVar("T")
PerRun = Annotated[T, Role.PER_RUN]
Incidental = Annotated[T, Role.INCIDENTAL]
Repeat = Annotated[T, Role.REPEAT]
SameData = Annotated[T, Role.SAME_DATA]
Shorthand = Annotated[T, Role.SHORTHAND]
Verbatim = Annotated[T, Role.VERBATIM]

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
# Hydra reads `name=2027` as a number.
Text = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]
Location = Incidental[Verbatim[Text | None]]  # what lies there counts, and not where it lies


def sections(annotation: Any) -> list[type[Section]]:
    """The sections that a field may hold: one for each option of its group."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for member in get_args(annotation) for section in sections(member)]


def option_names(section: type[Section]) -> tuple[str, ...]:
    return get_args(section.model_fields["name"].annotation) if "name" in section.model_fields else ()


def keys_with(role: Role, section: type[Section]) -> frozenset[str]:
    """The dotted keys below `section` that have this role. A key may stand for a whole section."""
    keys = set()
    for name, field in section.model_fields.items():
        if role in field.metadata:
            keys.add(name)
        keys |= {f"{name}.{key}" for inner in sections(field.annotation) for key in keys_with(role, inner)}
    return frozenset(keys)


def flatten(tree: Mapping[str, Any], without: Collection[str] = (), prefix: str = "") -> dict[str, Any]:
    """The leaves of `tree` under their dotted keys. `without` may name leaves or whole sections."""
    leaves: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if key in without:
            continue
        if isinstance(value, dict):
            leaves |= flatten(value, without, f"{key}.")
        else:
            leaves[key] = value
    return leaves


def lookup(tree: Any, key: str) -> Any:
    """The value under a dotted key, or None where there is none."""
    for name in key.split("."):
        if isinstance(tree, list) and name.isdigit() and int(name) < len(tree):
            tree = tree[int(name)]
        elif isinstance(tree, dict):
            tree = tree.get(name)
        else:
            return None
    return tree


def replaced(tree: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A copy of `tree` with one value changed, which shares all other branches with it."""
    first, _, rest = key.partition(".")
    return {**tree, first: replaced(tree.get(first) or {}, rest, value) if rest else value}
