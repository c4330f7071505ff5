"""The named sets: scikit-learn's digits, MNIST, Fashion-MNIST and CIFAR-10."""

import gzip
import math
import tarfile
from dataclasses import replace
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from chainrule.config.data import CommonData, Digits, NamedData
from chainrule.data.dataset import Examples
from chainrule.data.files import downloaded, existing, find_under, intact
from chainrule.data.preprocessor import Features, Findings, Scaled, fit_arrays
from chainrule.data.targets import classes, numbered_classes
from chainrule.errors import UserError

IDX_NAMES = [f"{part}-{file}-ubyte" for part in ("train", "t10k") for file in ("images-idx3", "labels-idx1")]
# Where the gzipped files are published, and their MD5 sums in the order of IDX_NAMES.
RELEASES = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        (
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    "fashion_mnist": (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        (
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
}
_UNSIGNED_BYTES = 0x08

# CIFAR-10's binary release. The Python release is pickled, and would run code when read.
ARCHIVE = "cifar-10-binary.tar.gz"
_CIFAR_RELEASE = (f"https://www.cs.toronto.edu/~kriz/{ARCHIVE}", "c32a1d4ab5d03f1284b67883e8d87530")
BATCHES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
_RECORD = np.dtype([("label", np.uint8), ("image", np.uint8, (3, 32, 32))])


def files(config: Digits | NamedData) -> dict[str, Path]:
    if isinstance(config, Digits):
        return {"digits": _digits_file()}
    if config.name == "cifar10":
        if config.root is None:
            return {ARCHIVE: downloaded(config.name, *_CIFAR_RELEASE)}
        if (archive := existing(config.root) / ARCHIVE).is_file():
            return {ARCHIVE: archive}
        return {name: find_under(config.root, [name, f"cifar-10-batches-bin/{name}"]) for name in BATCHES}
    if root := config.root:
        return {n: find_under(root, [n, f"{n}.gz", n.replace("-idx", ".idx")]) for n in IDX_NAMES}
    site, sums = RELEASES[config.name]
    return {n: downloaded(config.name, f"{site}/{n}.gz", md5) for n, md5 in zip(IDX_NAMES, sums, strict=True)}


def read(config: Digits | NamedData) -> Examples:
    paths = list(files(config).values())
    if isinstance(config, Digits):
        cells = np.loadtxt(paths[0], delimiter=",", dtype=np.int64)
        return Examples(cells[:, :-1].reshape(-1, 1, 8, 8), cells[:, -1], numbered_classes(10), _fit_digits)
    images, labels = _read_cifar(paths) if config.name == "cifar10" else _read_mnist(paths)
    y, tested = np.concatenate(labels).astype(np.int64), len(labels[-1])
    targets = (
        classes("label", CLASSES) if config.name == "cifar10" else numbered_classes(y.max(initial=0) + 1)
    )
    return Examples(np.concatenate(images), y, targets, parts={"train": len(y) - tested, "test": tested})


@cache
def _digits_file() -> Path:
    """Located without importing scikit-learn, which takes longer than a small run."""
    return Path(str(distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")))


def _fit_digits(x: np.ndarray, rows: np.ndarray, config: CommonData, findings: Findings) -> Features:
    features = fit_arrays(x, rows, config, findings)
    assert isinstance(features, Scaled)
    return features if config.standardize else replace(features, scale=[16.0])  # the darkest pixel


def _read_mnist(paths: list[Path]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    images = [_read_idx(path, axes=3)[:, None] for path in paths[0::2]]
    labels = [_read_idx(path, axes=1) for path in paths[1::2]]
    if list(map(len, images)) != list(map(len, labels)) or images[0].shape[1:] != images[1].shape[1:]:
        raise UserError(f"The IDX files in {paths[0].parent} differ in size. Use the four files of one set.")
    return images, labels


def _read_idx(path: Path, axes: int) -> np.ndarray:
    """An IDX file is two zero bytes, a type, the number of axes, their big-endian sizes, and the values."""
    with intact(path, ValueError):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if content[:4] != bytes([0, 0, _UNSIGNED_BYTES, axes]):
            raise ValueError("it does not start as this IDX file should")
        shape = np.frombuffer(content, ">u4", count=axes, offset=4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * axes)
        if len(values) != math.prod(shape):
            raise ValueError(f"it holds {len(values):,} of {math.prod(shape):,} values")
    return values.reshape(shape)


def _read_cifar(paths: list[Path]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    is_packed = paths[0].name == ARCHIVE
    batches = _unpack(paths[0]) if is_packed else [_records(path.read_bytes(), path) for path in paths]
    return [batch["image"] for batch in batches], [batch["label"] for batch in batches]


def _unpack(path: Path) -> list[np.ndarray]:
    with intact(path, tarfile.TarError, KeyError), tarfile.open(path) as archive:
        # In the archive's own order, since going back in a gzip stream starts it over.
        members = {
            Path(item.name).name: file.read() for item in archive if (file := archive.extractfile(item))
        }
        return [_records(members[name], path) for name in BATCHES]


def _records(content: bytes, path: Path) -> np.ndarray:
    with intact(path, ValueError):
        if not content or len(content) % _RECORD.itemsize:
            raise ValueError("it ends within an image")
        records = np.frombuffer(content, _RECORD)
        if records["label"].max() >= len(CLASSES):
            raise ValueError("it has labels above 9")
    return records
