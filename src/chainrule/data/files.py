"""Where a source's files lie: at the user's paths, under `data.root`, or in the download cache."""

import gzip
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from chainrule.config.data import OwnData
from chainrule.data.dataset import PARTS, Part
from chainrule.errors import UserError, did_you_mean


def own_paths(config: OwnData) -> dict[Part, Path]:
    if config.path is None:
        raise UserError(f"data={config.name} needs your data. Name it with data.path=PATH.")
    paths = (config.path, config.val_path, config.test_path)
    return {part: existing(path) for part, path in zip(PARTS, paths, strict=True) if path is not None}


def own_files(config: OwnData) -> dict[str, Path]:
    paths = own_paths(config)
    for path in paths.values():
        if path.is_dir():
            raise UserError(f"{path} is a folder. Name a file or, for a folder of images, set data=images.")
    return {str(part): path for part, path in paths.items()}


def existing(name: str | Path) -> Path:
    path = Path(name).expanduser()
    if not path.exists():
        beside = sorted(path.parent.glob("[!.]*"))
        raise UserError(
            f"{path} does not exist. {did_you_mean(path, beside) if beside else 'Check the path.'}"
        )
    if not path.is_file() and not path.is_dir():  # it could be read only once, or wait for ever
        raise UserError(f"{path} is a pipe or a device. Save its content to a file, and name that.")
    return path


def find_under(root: str, names: Sequence[str]) -> Path:
    """The first of `names` that is a file in `root`."""
    folder = existing(root)
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise UserError(f"{folder} has no {names[0]}. Point data.root at its folder, or unset it to download.")


def downloaded(dataset: str, url: str, md5: str) -> Path:
    """The cached copy of `url`. It enters the cache only whole and with the right checksum."""
    path = platformdirs.user_cache_path("chainrule") / dataset / url.rpartition("/")[2]
    if not path.is_file():
        import pooch

        try:
            pooch.retrieve(url, f"md5:{md5}", fname=path.name, path=path.parent)
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            raise UserError(
                f"Could not download {url} ({cause}). Try again, or point data.root at a copy."
            ) from None
    return path


@contextmanager
def intact(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """Blame the file for a failure to unpack it, and for the `errors` of the library that reads it."""
    faults: tuple[type[Exception], ...] = (EOFError, gzip.BadGzipFile, zlib.error, *errors)
    try:
        yield
    except faults as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{path} is damaged or cut short ({cause}). Replace it with a whole copy.") from None
