"""Files that are whole or absent whenever the process dies, and in which users' text stays text."""

import json
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from chainrule.errors import UserError

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a sibling to write to, which takes the place of `path` if the block succeeds."""
    draft = path.with_name(f".{platform.node()}-{os.getpid()}.draft")  # a cluster's nodes share the folder
    try:
        yield draft
        draft.replace(path)
    except BaseException as error:
        draft.unlink(missing_ok=True)
        if isinstance(error, OSError) and error.filename in (None, str(draft)):
            error.filename = str(path)
        raise


def write_whole(path: Path, content: bytes | memoryview, durable: bool = False) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)
        if durable:
            flush_to_disk(draft)


def flush_to_disk(path: Path) -> None:
    """A file's content, or a folder's names. Some systems cannot flush a folder."""
    with suppress(FileNotFoundError if path.is_file() else OSError):
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def require_no_link(*folders: Path) -> None:
    """Of folders in a sweep that we are about to write into. The sweep may have come from someone else."""
    for folder in filter(Path.is_symlink, folders):
        raise UserError(f"{folder} is a link, and chainrule writes only inside a sweep's folder. Remove it.")


class DamagedFile(UserError):
    """A stored file cannot be read."""


def check_format(path: Path, found: object, supported: int) -> None:
    if not isinstance(found, int):
        raise DamagedFile(f"{path} is damaged, or is not a file of chainrule's.")
    if found > supported:
        raise UserError(
            f"{path} has format {found}, and this chainrule reads formats up to {supported}. "
            "Upgrade chainrule to open it."
        )


def write_json(path: Path, version: int, content: dict[str, Any]) -> None:
    write_whole(path, json.dumps({"format": version, **content}).encode())


def read_json(path: Path, supported: int, parse: Callable[[bytes], Any] = json.loads) -> dict[str, Any]:
    try:
        content = dict(parse(path.read_bytes()))
    except (ValueError, TypeError):
        content = {}
    check_format(path, content.pop("format", None), supported)
    return content


def escape_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_formula = text.startswith(("=", "@", "\t", "\r")) or (text.startswith(("+", "-")) and len(text) > 1)
    return f"'{text}" if is_formula and not _NUMBER.fullmatch(text) else text
