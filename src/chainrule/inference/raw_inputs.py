"""`export --raw`: a model's preparation in ONNX operators, in front of its network.

Each function here repeats a `transform` of `chainrule.data`, in float64 as that is.
"""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, compose, helper, numpy_helper

from chainrule.config.data import TableFormat
from chainrule.data.preprocessor import Pixels, Scaled
from chainrule.data.tables.cells import missing_words
from chainrule.data.tables.encoding import CYCLES, Column, TableFeatures
from chainrule.data.tables.parsing import BOOLEAN_PAIRS
from chainrule.errors import UserError
from chainrule.model import Model
from chainrule.phrases import dimensions, listed

_PREFIX = "chainrule/"  # of all inner names, so that none is a column's
_SPACE = r"[\s\pZ\x00]"
_PATTERNS = 255  # in one regular expression, whose size RE2 limits
_HOLDS = {
    "number": "float64, with NaN for no value",
    "date": "float64 seconds since 1970, with NaN for no value",
    "boolean": "strings, such as yes, false or 1",
    "category": "strings",
}


class _Graph:
    """Nodes in the order of their making. Equal ones are made once, as where folds share their categories."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self._made: dict[bytes, str] = {}

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """An input is a value's name or a constant. Returns the name of the output."""
        names = [
            each
            if isinstance(each, str)
            else self("Constant", value=numpy_helper.from_array(np.asarray(each)))
            for each in inputs
        ]
        node = helper.make_node(operator, names, [], **attributes)
        if (key := node.SerializeToString()) not in self._made:
            self._made[key] = f"{_PREFIX}raw/{len(self.nodes)}"
            node.output.append(self._made[key])
            self.nodes.append(node)
        return self._made[key]


def with_raw_inputs(network: ModelProto, model: Model) -> tuple[ModelProto, list[str]]:
    """The same model on raw rows, and lines that describe its inputs."""
    if any(features.kind == "encoded" for features in model.features):
        raise UserError(
            "--raw cannot put data.encoder into the file. Leave it out, and export the head alone."
        )
    op, outputs = _Graph(), [each.name for each in network.graph.output]
    prepare = _table if model.features[0].kind == "table" else _array
    features, inputs, lines = prepare(op, model, outputs)
    whole = compose.add_prefix(network, _PREFIX)
    nodes = [
        *op.nodes,
        helper.make_node("Cast", [features], [whole.graph.input[0].name], to=TensorProto.FLOAT),
        *whole.graph.node,
        *(helper.make_node("Identity", [_PREFIX + name], [name]) for name in outputs),
    ]
    for output, name in zip(whole.graph.output, outputs, strict=True):
        output.name = name
    for field, values in (("node", nodes), ("input", inputs)):
        whole.graph.ClearField(field)
        getattr(whole.graph, field).extend(values)
    return whole, lines


def _array(op: _Graph, model: Model, outputs: list[str]) -> tuple[str, list[ValueInfoProto], list[str]]:
    shape = model.features[0].shape
    if any(features.shape != shape for features in model.features):
        raise UserError("These runs take images of several sizes. Leave out --raw, or add --ensemble 1.")
    x, parts = op("Cast", "x", to=TensorProto.DOUBLE), []
    along = (-1, 1, 1) if len(shape) == 3 else (-1,)
    for features in model.features:
        if isinstance(features, Pixels):
            scale, shift = (np.reshape(each, along) for each in (features.scale, features.shift))
            parts.append(op("Add", op("Mul", x, scale), shift))
        elif isinstance(features, Scaled):
            mean, scale, low, high = (
                np.reshape(each, along).astype(float)
                for each in (features.mean, features.scale, features.low, features.high)
            )
            parts.append(op("Where", _within(op, x, low, high), op("Div", op("Sub", x, mean), scale), 0.0))
    whole = parts[0] if len(parts) == 1 else op("Concat", *(op("Flatten", part) for part in parts), axis=1)
    holds = "pixels from 0 to 255" if isinstance(model.features[0], Pixels) else "as the training rows were"
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", *shape])]
    return whole, inputs, [f"Input: x, float32, rows × {dimensions(shape)}, {holds}"]


def _within(op: _Graph, values: str, low: Any, high: Any) -> str:
    """False for NaN too."""
    return op("And", op("GreaterOrEqual", values, low), op("LessOrEqual", values, high))


def _table(op: _Graph, model: Model, outputs: list[str]) -> tuple[str, list[ValueInfoProto], list[str]]:
    tables = [each for each in model.features if isinstance(each, TableFeatures)]
    columns = [column for features in tables for column in features.columns]
    kinds, names = {column.name: column.kind for column in columns}, {}
    for column in columns:
        if column.kind != kinds[column.name]:
            raise UserError(
                f"These runs read {column.name} in two ways. Leave out --raw, or add --ensemble 1."
            )
    for name in kinds:
        names[name] = name
        while names[name] in outputs or (names[name] != name and names[name] in kinds):
            names[name] += "_"
    form = model.table_format({})
    features = [feature for column in columns for feature in _encoded(op, column, names[column.name], form)]
    as_columns = (op("Unsqueeze", op("Cast", each, to=TensorProto.FLOAT), [1]) for each in features)
    types = {"boolean": TensorProto.STRING, "category": TensorProto.STRING}
    inputs = [
        helper.make_tensor_value_info(names[name], types.get(kind, TensorProto.DOUBLE), ["rows"])
        for name, kind in kinds.items()
    ]
    by_kind = {kind: [names[name] for name in kinds if kinds[name] == kind] for kind in _HOLDS}
    lines = [f"  {_HOLDS[kind]}: {listed(each, 12)}" for kind, each in by_kind.items() if each]
    return op("Concat", *as_columns, axis=1), inputs, ["Inputs, each with one value for each row:", *lines]


def _encoded(op: _Graph, column: Column, cells: str, form: TableFormat) -> list[str]:
    """As `Column.encode`."""

    def matches(patterns: Iterable[str]) -> str:
        return op("RegexFullMatch", cells, pattern=f"{_SPACE}*(?:{'|'.join(patterns)}){_SPACE}*")

    if column.kind == "category":
        gaps = matches(f"(?i:{_escaped(word)})" for word in missing_words(form))
        flags = [op("And", matches([_pattern(key)]), op("Not", gaps)) for key in column.categories]
        if column.means:
            patterns = list(map(_pattern, column.means))
            table = np.array([[0.0] * column.mean_count, *column.means.values()])
            place = op("Where", gaps, 0, _place_among(op, patterns, matches))
            flags += [op("Gather", each, place) for each in table.T]
        return flags + [gaps] * column.flags_missing

    values = cells
    if column.kind == "boolean":
        no, yes = (
            matches([_pattern(str(truth)), *(f"(?i:{_pattern(pair[truth])})" for pair in BOOLEAN_PAIRS)])
            for truth in (0, 1)
        )
        values = op("Where", yes, 1.0, op("Where", no, 0.0, math.nan))
    for code in _numbers(form.missing) if column.kind == "number" else ():
        values = op("Where", op("Equal", values, code), math.nan, values)
    known = _within(op, values, float(column.low), float(column.high))
    filled = op("Where", known, values, float(column.fill))
    features = [op("Div", op("Sub", filled, float(column.mean)), float(column.scale))]
    for cycle in column.cycles:
        angle = op("Mul", values, 2 * math.pi / CYCLES[cycle])
        for phase in (0.0, math.pi / 2):  # onnxruntime has no cosine of float64 in every release
            features.append(op("Where", op("IsNaN", values), 0.0, op("Sin", op("Add", angle, phase))))
    return features + [op("Not", known)] * column.flags_missing


def _place_among(op: _Graph, patterns: list[str], matches: Callable[[Iterable[str]], str]) -> str:
    """Of the pattern that matches, from 1, or 0 for none. It takes a match for each bit of that number."""
    place = op("Constant", value=numpy_helper.from_array(np.array(0)))
    for start in range(0, len(patterns), _PATTERNS):
        some = list(enumerate(patterns[start : start + _PATTERNS], 1))
        own = op("Where", matches(pattern for _, pattern in some), start, 0)
        for bit in (2**power for power in range(len(some).bit_length())):
            is_set = matches(pattern for number, pattern in some if number & bit)
            own = op("Add", own, op("Where", is_set, bit, 0))
        place = op("Max", place, own)
    return place


def _numbers(words: Iterable[str]) -> list[float]:
    return [
        float(word) for word in words if re.fullmatch(r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*", word)
    ]


def _pattern(key: str) -> str:
    """In RE2's syntax, the spellings that `category_keys` turns into this key."""
    ignores_case = len(key) > 2
    single, several = _compatible(ignores_case)
    spellings = [key, unicodedata.normalize("NFD", key)]
    spellings += [key.replace(normal, char) for char, normal in several.items() if normal in key]

    def letter(char: str) -> str:
        return f"{_SPACE}+" if char == " " else f"[{_escaped(char + single.get(char, ''))}]"

    words = "|".join("".join(map(letter, spelling)) for spelling in dict.fromkeys(spellings))
    ending = r"(?:\.0*)?" if re.fullmatch(r"-?\d+", key) else r"\.?" if re.search(r"\w$", key) else ""
    return f"(?{'i' * ignores_case}:{words}){ending}"


@cache
def _compatible(in_lower_case: bool) -> tuple[dict[str, str], dict[str, str]]:
    """By NFKC: what turns into each character, as ² into 2, and what turns into several, as ™ into TM."""
    single, several = defaultdict[str, str](str), {}
    for char in map(chr, range(0x41, 0x10000)):
        normal = unicodedata.normalize("NFKC", char)
        normal = normal.lower() if in_lower_case else normal
        if len(normal) > 1:
            several[char] = normal
        elif normal != char:
            single[normal] += char
    return single, several


def _escaped(text: str) -> str:
    return "".join(char if char.isascii() and char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)
