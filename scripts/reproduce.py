"""Train the presets of docs/published.md, and check each against the result that it is meant to reach.

    python scripts/reproduce.py [PRESET ...] [--mnist FOLDER] [--fashion-mnist FOLDER] [KEY=VALUE ...]

Runs that have finished are not trained again, so an interrupted reproduction goes on where it stopped.
The exit status is 1 if a result is out of its bounds.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd

ERROR = "test error %"


class Bound(NamedTuple):
    what: str
    measured: float
    lowest: float = 0
    highest: float = 100

    @property
    def met(self) -> bool:
        return self.lowest <= self.measured <= self.highest


def nielsen(table: pd.DataFrame) -> Iterator[Bound]:
    yield Bound("error %, best restart", table[ERROR].iloc[0], highest=5.0)


def lecun98(table: pd.DataFrame) -> Iterator[Bound]:
    for recipe, row in table.iterrows():
        yield Bound(f"error %, {recipe}", row[ERROR], highest=row["published %"])


def dropout(table: pd.DataFrame) -> Iterator[Bound]:
    error = table[ERROR]
    yield Bound("error %, dropout", error["dropout"], highest=1.35)
    # On 10,000 images, an error near 1.5% has a standard error of 0.12.
    yield Bound("points better than plain", error["plain"] - error["dropout"], lowest=0.25)


def tying(table: pd.DataFrame) -> Iterator[Bound]:
    error = table[ERROR]
    yield Bound("error %, hashed", error["hashed"], highest=3.2)
    yield Bound("points better than plain", error["plain"] - error["hashed"], lowest=0.25)


def fashion(table: pd.DataFrame) -> Iterator[Bound]:
    yield Bound("error %, mlp", table[ERROR]["mlp"], highest=11.0)
    yield Bound("error %, cnn", table[ERROR]["cnn"], highest=8.0)


def driving(table: pd.DataFrame) -> Iterator[Bound]:
    completed = table["roads completed"]
    yield Bound("% within two units", 100 * table["within two units"]["trained"], lowest=90)
    yield Bound("roads completed", completed["trained"], lowest=19, highest=20)
    yield Bound("roads completed, untrained", completed["untrained"], highest=0)


def temporal_xor(table: pd.DataFrame) -> Iterator[Bound]:
    first, second, third = 100 * table["test/acc"]
    yield Bound("% of XOR bits", third, lowest=99)
    yield Bound("% of other bits", (first + second) / 2, lowest=45, highest=55)


# Each preset's bounds, from the table that it ends in, and the option that names its data's folder.
PRESETS: dict[str, tuple[Callable[[pd.DataFrame], Iterator[Bound]], str]] = {
    "temporal_xor": (temporal_xor, ""),
    "driving": (driving, ""),
    "nielsen": (nielsen, "mnist"),
    "lecun98": (lecun98, "mnist"),
    "tying": (tying, "mnist"),
    "fashion": (fashion, "fashion_mnist"),
    "dropout": (dropout, "mnist"),
}


def reproduce(preset: str, overrides: list[str], args: argparse.Namespace) -> Iterator[dict[str, object]]:
    bounds, data = PRESETS[preset]
    lesson = args.output_dir / preset / "summary" / "lesson.csv"
    lesson.unlink(missing_ok=True)  # an earlier command's must not pass for this one's
    command = ["chainrule", "train", f"experiment={preset}", f"output_dir='{args.output_dir}'", *overrides]
    if root := getattr(args, data, None):
        command.append(f"data.root='{root}'")
    began = time.monotonic()
    if subprocess.run([sys.executable, "-m", *command]).returncode or not lesson.exists():
        sys.exit(f"experiment={preset} did not finish.")
    seconds = round(time.monotonic() - began)
    for bound in bounds(pd.read_csv(lesson, index_col=0)):
        yield {
            "preset": preset,
            "result": bound.what,
            "measured": round(bound.measured, 2),
            "bounds": f"{bound.lowest:g} to {bound.highest:g}",
            "met": bound.met,
            "seconds": seconds,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help=f"overrides, and any of {', '.join(PRESETS)} (default: all)")
    parser.add_argument(
        "--mnist", type=Path, help="the folder of its four IDX files (default: download them)"
    )
    parser.add_argument("--fashion-mnist", type=Path, help="the same, for Fashion-MNIST")
    parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
    args = parser.parse_intermixed_args()
    overrides = [word for word in args.words if "=" in word]
    presets = [word for word in args.words if "=" not in word] or list(PRESETS)
    if unknown := [preset for preset in presets if preset not in PRESETS]:
        parser.error(f"{unknown[0]} is none of {', '.join(PRESETS)}")

    results = pd.DataFrame(row for preset in presets for row in reproduce(preset, overrides, args))
    print(f"\n{results.to_string(index=False)}")
    sys.exit(0 if results["met"].all() else 1)


if __name__ == "__main__":
    main()
