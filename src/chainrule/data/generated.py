"""Small data sets that are drawn from a seed, each made to show one thing.

They use NumPy's RandomState, whose stream is frozen, so a set is the same under every version.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from chainrule.config.data import Drawn, FivePoints, Gates, Generated, Noisy, Regions, TemporalXor
from chainrule.data.dataset import Examples
from chainrule.data.targets import Targets, classes
from chainrule.memory import require_memory

PERIOD = 3  # of the temporal XOR
# A shape is a union of convex pieces, and a piece is where a x + b y < c holds for each of its (a, b, c).
_SHAPES = {
    "half_plane": [[(1, -2, -0.2)]],
    "convex": [[(0, -1, 0.7), (2, 1, 0.9), (-2, 1, 0.9)]],
    "union": [
        [(-1, 0, 0.85), (0, -1, 0.85), (1, 1, -0.35)],
        [(1, 0, 0.85), (0, 1, 0.85), (-1, -1, -0.35)],
    ],
}


def files(config: Generated) -> dict[str, Path]:
    return {}


def read(config: Generated) -> Examples:
    if isinstance(config, Drawn):
        row_bytes = 60_000 if config.name == "roads" else 200  # at the peak of drawing them
        require_memory(config.rows * row_bytes, f"Drawing {config.rows:,} rows", "Lower data.rows.")
    sets: list[Callable[[Any], Examples]] = [five_points, gates, bumps, moons, regions, temporal_xor, roads]
    return next(draw for draw in sets if draw.__name__ == config.name)(config)


def five_points(config: FivePoints) -> Examples:
    """Five points near a line: few enough to check a least-squares fit on paper."""
    points = np.array([(1, 1), (3, 2.2), (2, 2), (1.5, 1.9), (4, 3.1)])
    return Examples(points[:, :1], points[:, 1:], Targets("regression", ["y"]))


def gates(config: Gates) -> Examples:
    """The truth tables of logic gates over two bits. One gate makes two classes, and several a label each."""
    bits = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    a, b = bits.T == 1
    outputs = {"and": a & b, "or": a | b, "not": ~a, "xor": a ^ b}
    names, labels = [str(gate) for gate in config.gates], ["0", "1"]
    y = np.stack([outputs[name] for name in names], axis=1)
    if len(names) == 1:
        return Examples(bits, y[:, 0].astype(np.int64), classes(names[0], labels))
    return Examples(bits, y, Targets("multilabel", names, [labels] * len(names)))


def bumps(config: Noisy) -> Examples:
    """The height of a surface with two hills and a hollow, at points of a square."""
    centres, heights, radius = [(-0.45, 0.4), (0.5, 0.35), (0.05, -0.45)], [1.0, 0.6, -0.7], 0.28
    rng = np.random.RandomState(config.draw_seed)
    points = rng.uniform(-1, 1, (config.rows, 2))
    squared_distances = np.square(points[:, None] - centres).sum(axis=2)
    height = np.exp(-squared_distances / (2 * radius**2)) @ heights + rng.normal(0, config.noise, config.rows)
    return Examples(points, height[:, None], Targets("regression", ["height"]))


def moons(config: Noisy) -> Examples:
    """Two interlocking half circles, blurred until they overlap, so that fitting every point is a mistake."""
    rng = np.random.RandomState(config.draw_seed)
    is_lower = np.arange(config.rows) % 2
    angle = rng.uniform(0, np.pi, config.rows)
    upper = np.stack([np.cos(angle) - 0.5, np.sin(angle) - 0.25], axis=1)
    points = np.where(is_lower[:, None], -upper, upper) + rng.normal(0, config.noise, upper.shape)
    return Examples(points, is_lower, classes("moon", ["upper", "lower"]))


def regions(config: Regions) -> Examples:
    """Points of a square, inside or outside a half-plane, a triangle, or the union of two triangles."""
    points = np.random.RandomState(config.draw_seed).uniform(-1, 1, (config.rows, 2))
    sides = np.array(_SHAPES[config.shape])  # (pieces, sides, 3)
    within = sides[..., :2] @ points.T < sides[..., 2:]
    inside = within.all(axis=1).any(axis=0)
    return Examples(points, inside.astype(np.int64), classes(config.shape, ["outside", "inside"]))


def temporal_xor(config: TemporalXor) -> Examples:
    """Elman's (1990) stream of bits, in which every third is the XOR of the two before it.

    A row is a window of the stream, and its class is the next bit. Nothing marks where a triple starts.
    """
    positions = config.window + np.arange(config.rows)
    first, second = np.random.RandomState(config.draw_seed).randint(2, size=(2, positions[-1] // PERIOD + 1))
    stream = np.stack([first, second, first ^ second], axis=1).ravel().astype(np.int64)
    windows = stream[positions[:, None] + np.arange(-config.window, 0)]
    # A row is numbered by its target's place in the stream, which says whether that bit is an XOR.
    return Examples(windows, stream[positions], classes("next bit", ["0", "1"]), rows=positions)


# Winding roads, what a car's camera sees of them, and how to steer (after ALVINN, Pomerleau 1989).
# Lengths are in metres. A road runs along x. Everything is vectorised over roads, with one car on each.
HEIGHT, WIDTH = 30, 32  # of a camera image
STEERING = np.linspace(0.1, -0.1, 45)  # the curvature (1/m) that each output unit stands for, left to right
LOOK_AHEAD = 8.0

_SHORTEST, _LONGEST = np.array([140, 70, 40]), np.array([220, 110, 60])  # each wave's length lies between
_SLOPES = np.array([0.4, 0.25, 0.1])  # the steepest that each wave gets
_OFF_CENTRE, _ASKEW = 1.2, 0.15  # the most that a snapshot's car is out of line, in metres and radians
_HILL_WIDTH = 2.0  # in output units

# The ground under each pixel. In perspective, rows are evenly spaced in 1 / distance.
_AHEAD = 1 / np.linspace(1 / 20, 1 / 4, HEIGHT)[:, None]
_LEFT = _AHEAD * np.linspace(0.7, -0.7, WIDTH)


@dataclass(frozen=True)
class Cars:
    x: np.ndarray
    y: np.ndarray
    heading: np.ndarray  # radians to the left of the x axis

    def moved(self, curvature: np.ndarray, distance: float) -> "Cars":
        turn = curvature * distance
        chord = self.heading + turn / 2
        return Cars(self.x + distance * np.cos(chord), self.y + distance * np.sin(chord), self.heading + turn)


@dataclass(frozen=True)
class Roads:
    """A centre line is a sum of sine waves, y = Σ slope / k · sin(k x + phase)."""

    wavenumbers: np.ndarray  # (roads, waves)
    phases: np.ndarray
    half_width: np.ndarray  # (roads,)
    verge: np.ndarray  # brightness, from 0 to 1
    surface: np.ndarray

    @classmethod
    def random(cls, count: int, rng: np.random.RandomState) -> Self:
        shape = (count, len(_SLOPES))
        verge = rng.uniform(0.15, 0.4, count)
        return cls(
            wavenumbers=2 * np.pi / rng.uniform(_SHORTEST, _LONGEST, shape),
            phases=rng.uniform(0, 2 * np.pi, shape),
            half_width=rng.uniform(1.7, 2.3, count),
            verge=verge,
            surface=verge + rng.uniform(0.3, 0.45, count),
        )

    def centre(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The centre line's y and direction at x. The last axis of x counts roads."""
        y, slope = np.zeros((2, *x.shape))
        for k, phase, steepest in zip(self.wavenumbers.T, self.phases.T, _SLOPES, strict=True):
            angle = (k * x + phase).astype(np.float32)  # whose sine NumPy takes several times faster
            y += steepest / k * np.sin(angle)
            slope += steepest * np.cos(angle)
        return y, np.arctan(slope)

    def margin(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """How far inside the nearer edge a point lies. Off the road it is negative."""
        centre, direction = self.centre(x)
        return self.half_width - np.abs(y - centre) * np.cos(direction)

    def centred_cars(self) -> Cars:
        x = np.zeros_like(self.half_width)
        return Cars(x, *self.centre(x))

    def straying_cars(self, rng: np.random.RandomState) -> Cars:
        """A network that saw only perfect driving would not learn to recover from a mistake."""
        cars = self.centred_cars()
        aside, askew = rng.uniform(-1, 1, (2, len(cars.x)))
        return Cars(
            cars.x, cars.y + _OFF_CENTRE * aside / np.cos(cars.heading), cars.heading + _ASKEW * askew
        )

    def camera(self, cars: Cars, noise: float, rng: np.random.RandomState) -> np.ndarray:
        """(roads, 1, HEIGHT, WIDTH) bytes."""
        ahead, left = _AHEAD[..., None], _LEFT[..., None]
        cos, sin = np.cos(cars.heading), np.sin(cars.heading)
        margin = self.margin(cars.x + ahead * cos - left * sin, cars.y + ahead * sin + left * cos)
        pixel_width = left[:, :1] - left[:, 1:2]
        on_road = np.clip(margin / pixel_width + 0.5, 0, 1)  # an edge covers part of a pixel
        light = self.verge + on_road * (self.surface - self.verge) + rng.normal(0, noise, margin.shape)
        return (255 * light.clip(0, 1)).round().astype(np.uint8).transpose(2, 0, 1)[:, None]

    def right_curvature(self, cars: Cars) -> np.ndarray:
        """Of the arc that takes each car to the centre line, LOOK_AHEAD further on."""
        dx = LOOK_AHEAD * np.cos(self.centre(cars.x)[1])
        dy = self.centre(cars.x + dx)[0] - cars.y
        left = dy * np.cos(cars.heading) - dx * np.sin(cars.heading)
        return 2 * left / (dx**2 + dy**2)


def hill(curvature: np.ndarray) -> np.ndarray:
    """(rows, units) targets. Units near the right one are partly on, so a near miss costs little."""
    within_reach = curvature.clip(STEERING.min(), STEERING.max())
    units_away = (STEERING - within_reach[:, None]) / (STEERING[0] - STEERING[1])
    return np.exp(-0.5 * np.square(units_away / _HILL_WIDTH))


def roads(config: Noisy) -> Examples:
    """One snapshot of each road, so no two parts of the split share a road."""
    rng = np.random.RandomState(config.draw_seed)
    drawn = Roads.random(config.rows, rng)
    cars = drawn.straying_cars(rng)
    targets = Targets("regression", [f"steer{unit}" for unit in range(len(STEERING))])
    return Examples(drawn.camera(cars, config.noise, rng), hill(drawn.right_curvature(cars)), targets)
