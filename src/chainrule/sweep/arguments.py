"""Reading `train`'s arguments: Hydra's flags, overrides that hold the user's own text, and their configs."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from chainrule.config.check import GROUPS
from chainrule.config.schema import VERBATIM
from chainrule.errors import UserError

DEEPEST = 32  # brackets within brackets
MOST_YAML_VALUES = 100_000
_NESTING = {"[": 1, "(": 1, "{": 1, "]": -1, ")": -1, "}": -1}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(
            f"{message}. Settings are written KEY=VALUE, as optim.lr=0.1: see chainrule train --help."
        )


def parser() -> argparse.ArgumentParser:
    """Hydra's flags. Its own parser cannot be built on Python 3.14."""
    from hydra import __version__

    flags = _Parser(add_help=False)
    add = flags.add_argument
    add("overrides", nargs="*", help="KEY=VALUE")
    add("--help", "-h", action="store_true", help="Show the groups and keys")
    add("--hydra-help", action="store_true", help="Show these flags")
    add("--version", action="version", version=f"Hydra {__version__}", help="Show Hydra's version")
    add("--cfg", "-c", choices=["job", "hydra", "all"], help="Show the config, and train nothing")
    add("--resolve", action="store_true", help="With --cfg, resolve interpolations")
    add("--package", "-p", help="With --cfg, show only this section")
    add("--run", "-r", action="store_true", help="Train one run")
    add("--multirun", "-m", action="store_true", help="Train a sweep")
    add("--shell-completion", "-sc", action="store_true", help='eval "$(chainrule train -sc install=bash)"')
    add("--config-dir", "-cd", help="A folder of your own configs; the default is ./conf")
    add("--config-path", "-cp", help="A folder of configs in place of the built-in one")
    add("--config-name", "-cn", default="config", help="The primary config's name")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    add("--info", "-i", const="all", nargs="?", choices=topics, help="Show how Hydra composes the config")
    return flags


def parse(argv: Sequence[str]) -> argparse.Namespace:
    for argument in argv:
        if not isinstance(argument, str):
            example = 'train("seed=0,1", "optim.lr=0.1")'
            raise UserError(f"Give each override as its own string, as in {example}: {argument!r}")
        if (text := argument.encode(errors="replace").decode()) != argument:
            raise UserError(f"{text} is not valid UTF-8. If it names a file, rename that.")
        if max(_depths(argument), default=0) > DEEPEST:
            raise UserError(f"{argument[:40]}... has brackets more than {DEEPEST} deep. Flatten it.")
    args = parser().parse_intermixed_args(argv)
    args.overrides = [_with_text_quoted(line) for line in args.overrides]
    if args.config_dir and not Path(args.config_dir).is_dir():
        raise UserError(f"--config-dir {args.config_dir} is not a folder.")
    return args


def _depths(text: str) -> list[int]:
    return list(itertools.accumulate(_NESTING.get(character, 0) for character in text))


def _items(text: str) -> list[str]:
    """Split at the commas that stand outside all brackets."""
    cuts = [place for place, depth in enumerate(_depths(text)) if text[place] == "," and depth <= 0]
    return [text[start + 1 : end].strip() for start, end in itertools.pairwise([-1, *cuts, len(text)])]


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _as_written(text: str) -> str:
    """Hydra's grammar refuses many paths and names, and reads `1.50` as 1.5."""
    try:
        value: Any = OverridesParser.create().parse_overrides([f"key={text}"])[0].value()
    except HydraException:
        value = None
    if isinstance(value, list) and ("'" in text or '"' in text):  # the user has quoted its names
        return text
    if isinstance(value, list | None) and all(item[:1] + item[-1:] == "[]" for item in _items(text)):
        lists = ([_as_written(name) for name in _items(item[1:-1]) if name] for item in _items(text))
        return ",".join(f"[{','.join(names)}]" for names in lists)
    return _quoted(text) if isinstance(value, int | float | None) else text


def _with_text_quoted(line: str) -> str:
    key, _, value = line.partition("=")
    if value.startswith(("'", '"')) or value in ("", "null"):
        return line
    if key == "notes":  # prose has commas
        return f"{key}={_quoted(value)}"
    return f"{key}={_as_written(value)}" if key in VERBATIM else line


def local_configs(overrides: Sequence[str], built_in: Path) -> tuple[Path, bool] | None:
    """`./conf` if it is for us, and whether its files win over the built-in ones.

    One with a primary config is another Hydra app's, or a checkout's. It serves only options that we lack.
    """
    folder = Path("conf")
    if not any((folder / group).is_dir() for group in GROUPS) or folder.resolve() == built_in.resolve():
        return None
    if not any(folder.glob("*.yaml")):
        return folder, True
    pairs = (line.partition("=") for line in overrides)
    files = [
        f"{key}/{option}.yaml" for key, _, options in pairs if key in GROUPS for option in _items(options)
    ]
    adds = any((folder / file).is_file() and not (built_in / file).is_file() for file in files)
    return (folder, False) if adds else None


def check_yaml(path: Path) -> None:
    """A few lines of aliases within aliases stand for billions of values, which OmegaConf would all copy."""
    sizes: dict[int, int] = {}

    def size(node: Any) -> int:
        if isinstance(node, yaml.ScalarNode | None):
            return 1
        if id(node) not in sizes:
            sizes[id(node)] = MOST_YAML_VALUES  # if it holds itself
            sizes[id(node)] = 1 + sum(map(size, node if isinstance(node, tuple) else node.value))
        return sizes[id(node)]

    with path.open("rb") as file:
        if size(yaml.compose(file, yaml.SafeLoader)) > MOST_YAML_VALUES:
            raise UserError(
                f"With its aliases written out, {path} has over {MOST_YAML_VALUES:,} values. Use fewer."
            )
