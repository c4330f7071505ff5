"""Making a figure, and saving it as a file and for TensorBoard.

Margins are fixed, because matplotlib's automatic layouts draw a figure twice. Nothing goes through pyplot,
so a notebook's own figures and backend are left alone.
"""

import hashlib
import io
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from chainrule.config.schema import Logging
from chainrule.report.columns import as_label
from chainrule.report.events import Events, encode_png
from chainrule.runs.files import write_whole

CHARACTER = 0.085  # inches, a little over the mean width in the default font
Size = tuple[float, float]


def literal(value: Any, longest: int = 24) -> str:
    """A user's value or label. matplotlib would read what stands between two dollar signs as a formula."""
    return as_label(value, longest).replace("$", r"\$")


def new_figure(
    title: str, size: Size = (5.0, 3.6), *, left: float = 0.9, bottom: float = 0.6, right: float = 0.3
) -> tuple[Figure, Axes]:
    """One plot of `size`, inside margins for its labels. All are in inches."""
    bottom += 0.15  # for the line that names the data
    width, height = left + size[0] + right, bottom + size[1] + 0.6
    figure = Figure(figsize=(width, height), dpi=100)
    figure.text(0.5, 1 - 0.3 / height, title, ha="center", va="center", size=10)
    return figure, figure.add_axes((left / width, bottom / height, size[0] / width, size[1] / height))


def room_for(labels: list[str]) -> float:
    """The margin that these tick labels need, with an axis label beyond them."""
    return 0.6 + CHARACTER * max(map(len, labels))


def crowded(labels: list[str], width: float) -> bool:
    return CHARACTER * (max(map(len, labels)) + 1) * len(labels) > width


def heat_map(
    title: str, shades: np.ndarray, texts: list[list[str]], rows: list[str], columns: list[str], colors: str
) -> tuple[Figure, Axes]:
    """A grid whose cells show their own values, so it needs no colour bar. NaN leaves a cell blank."""
    cell_width = max(0.3, CHARACTER * (max(len(text) for row in texts for text in row) + 1))
    size = (max(4.0, cell_width * len(columns)), max(3.2, 0.28 * len(rows)))
    upright = crowded(columns, size[0])
    figure, axes = new_figure(title, size, left=room_for(rows), bottom=room_for(columns) if upright else 0.6)
    mesh = axes.pcolormesh(shades, cmap=colors)
    brightness = mesh.to_rgba(shades)[..., :3] @ (0.3, 0.6, 0.1)
    for row, column in np.ndindex(shades.shape):
        if text := texts[row][column]:
            dark = brightness[row, column] < 0.5 and np.isfinite(shades[row, column])
            color = "white" if dark else "black"
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", size=9, color=color)
    axes.set_xticks(np.arange(len(columns)) + 0.5, columns, rotation=90 if upright else 0)
    axes.set_yticks(np.arange(len(rows)) + 0.5, rows)
    axes.invert_yaxis()
    return figure, axes


def save_figures(
    folder: Path, group: str, figures: Mapping[str, Figure], logging: Logging, source: str
) -> None:
    """Write `<group>-<name>.png` and log `<group>/<name>`. Figures of other names stay as they are.

    So each says in a corner what its `source` was: it may come to lie beside those of other data.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        path = folder / f"{group}-{name}.png"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # such a letter is drawn as a box
            pdf = _as_pdf(figure) if logging.figures == "pdf" else None
            figure.text(0.004, 0.004, literal(source, 80), size=7, color="grey", va="bottom")
            png = _as_png(figure)
        if _replace(path, png) or pdf:
            _replace(path.with_suffix(".pdf"), pdf)
        if logging.tensorboard:
            events = Events()
            events.png(0, f"{group}/{name}", png)
            events.save_as(folder, path.stem)


def _as_png(figure: Figure) -> bytes:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return encode_png(np.asarray(canvas.buffer_rgba())[..., :3])


def _as_pdf(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # TrueType, since publishers refuse the default Type 3
        figure.savefig(buffer, format="pdf", metadata={"CreationDate": None})
    return buffer.getvalue()


def _replace(path: Path, content: bytes | None) -> bool:
    """What another command drew under this name moves to `earlier/`. Returns whether anything changed."""
    if path.is_file():
        if (old := path.read_bytes()) == content:
            return False
        drawn = time.strftime("%Y%m%d-%H%M%S", time.localtime(path.stat().st_mtime))
        name = f"{path.stem}-{drawn}-{hashlib.sha256(old).hexdigest()[:6]}{path.suffix}"
        kept = path.parent / "earlier" / name
        kept.parent.mkdir(exist_ok=True)
        path.replace(kept)
    if content:
        write_whole(path, content)
    return True
