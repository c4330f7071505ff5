"""Lessons that repeat a paper. docs/published.md gives the sources, and how the recipes differ."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes

from chainrule.build import build_network
from chainrule.data.generated import PERIOD, STEERING, Roads
from chainrule.model import Model
from chainrule.presets import Lesson, Table, curve, decide, model_of, scores

# Test error in percent, by preset and recipe.
PUBLISHED: dict[str, dict[str | None, float]] = {
    "nielsen": {None: 4.58},
    "lecun98": {"linear": 12.0, "hidden_300": 4.7, "hidden_300_100": 3.05, "lenet5": 0.95},
    "dropout": {"plain": 1.60, "dropout": 1.25, "max_norm": 1.06},
    "tying": {"plain": 5.91, "hashed": 3.17},
    "fashion": {"mlp": 11.67, "cnn": 8.4},
}

UNSEEN_ROADS = 20
ROAD_METRES = 300  # the driver looks at the road once a metre
HALF_CAR = 0.8  # a car has left the road once a wheel has


def published(lesson: Lesson) -> Table:
    """Test errors beside the published ones."""
    lesson.require_data("mnist", "fashion_mnist")
    table = []
    for run in lesson.best:
        preset = run.value("experiment")
        recipe = run.choices.get(f"experiment/{preset}")
        row = lesson.settings(run) or {"recipe": recipe or lesson.name(run)}
        row |= {"seed": run.value("seed"), "params": run.params, "epochs": run.epochs, "kept": run.best_epoch}
        for tag, accuracy in scores(run, "acc").items():
            row[f"{tag.partition('/')[0]} error %"] = round(100 * (1 - accuracy), 2)
        table.append(row | {"published %": PUBLISHED.get(preset, {}).get(recipe, np.nan)})

    places = np.arange(len(table))
    axes = lesson.plot("Test error", ylabel="%", ymargin=0.2)
    for column, side, color in (("test error %", -0.2, "C0"), ("published %", 0.2, "darkgrey")):
        axes.bar_label(axes.bar(places + side, [row[column] for row in table], 0.4, color=color), fmt="%.2f")
    axes.set_xticks(places, list(map(lesson.name, lesson.best)))
    axes.legend(axes.containers, ["chainrule", "published"], ncols=2)
    if lesson.order.split == "val":
        named = {lesson.name(run): run for run in lesson.best}
        if len(named) == 1:  # its restarts are what there is to compare
            named = {f"seed={run.value('seed')}": run for run in lesson.runs}
        accuracies = {name: curve(run, "val/acc") for name, run in named.items()}
        errors = {name: (epochs, 100 * (1 - accuracy)) for name, (epochs, accuracy) in accuracies.items()}
        lesson.plot("Validation error", errors, xlabel="epoch", ylabel="%")
    return "Each recipe's best run by validation, beside the published result.", table


def temporal_xor(lesson: Lesson) -> Table:
    """Predicting a stream of bits: only every third follows from those before it."""
    lesson.require_data("temporal_xor")
    table, lines, shown = [], {}, 4 * PERIOD  # places in the stream, as in Elman's figure
    for run in lesson.best:
        test = lesson.test_rows(run)
        right = decide(model_of(run), test.x) == test.y
        for phase, bit in enumerate(("first (random)", "second (random)", "third (their XOR)")):
            hits = right[test.rows % PERIOD == phase]
            table.append(lesson.settings(run) | {"bit": bit, "rows": len(hits), "test/acc": hits.mean()})
        errors = [1 - right[test.rows % shown == place].mean() for place in range(shown)]
        lines[lesson.name(run)] = range(1, shown + 1), errors
    axes = lesson.plot("Error along the test stream", lines, "o-", ylabel="share of wrong guesses")
    axes.set(xlabel=f"place in each stretch of {shown} bits", xticks=range(1, shown + 1))
    return "How often the next bit is guessed, by its place in its triple.", table


def driving(lesson: Lesson) -> Table:
    """A network that steers from camera images: scored on snapshots, then left to drive on unseen roads."""
    lesson.require_data("roads")
    run = lesson.order.sorted(lesson.runs)[0]
    trained, test = model_of(run), lesson.test_rows(run)
    (checkpoint,), wanted = trained.checkpoints, trained.targets.to_own_units(test.y)
    initial = build_network([run.config], checkpoint.problem).state_dict()
    untrained = Model([replace(checkpoint, weights={name: each[0] for name, each in initial.items()})])
    # Another stream than the data's, so that none of these roads was in a snapshot.
    rng = np.random.RandomState([run.value("data.draw_seed"), 1])
    roads = Roads.random(UNSEEN_ROADS, rng)

    table, paths = [], {}
    for name, model in {"trained": trained, "untrained": untrained}.items():

        def steer(images: np.ndarray, model: Model = model) -> np.ndarray:
            return STEERING[decide(model, images).argmax(1)]

        near = np.abs(decide(model, test.x).argmax(1) - wanted.argmax(1)) <= 2
        paths[name], metres = drive(steer, roads, run.value("data.noise"), rng)
        driven = {"roads completed": np.sum(metres == ROAD_METRES), "mean metres": metres.mean()}
        table.append({"network": name, "within two units": near.mean(), **driven})
    lesson.plot("A test image", xticks=[], yticks=[]).imshow(test.x[0, 0], cmap="gray", vmin=0, vmax=255)
    units = range(len(STEERING))
    hills = {"target": (units, wanted[0]), "network": (units, decide(trained, test.x[:1])[0])}
    lesson.plot("The steering for it", hills, ".-", xlabel="output unit, from left to right")
    _draw_roads(lesson.plot("Five unseen roads, not to scale\n×: a wheel left the road"), roads, paths)
    return f"Steering on {len(test):,} test images, then {UNSEEN_ROADS} new roads of {ROAD_METRES} m.", table


def drive(
    steer: Callable[[np.ndarray], np.ndarray], roads: Roads, noise: float, rng: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """A closed loop: what `steer` sees next follows from the curvatures that it has chosen so far.

    Returns each car's x and y (steps, 2, roads), which are NaN once it has left its road, and its metres.
    """
    cars = roads.centred_cars()
    paths = np.full((ROAD_METRES, 2, len(cars.x)), np.nan)
    on_road, metres = np.ones(len(cars.x), bool), np.zeros(len(cars.x))
    for places in paths:
        cars = cars.moved(steer(roads.camera(cars, noise, rng)), 1.0)
        places[:, on_road] = cars.x[on_road], cars.y[on_road]
        on_road &= roads.margin(cars.x, cars.y) >= HALF_CAR
        metres += on_road
        if not on_road.any():
            break
    return paths, metres


def _draw_roads(axes: Axes, roads: Roads, paths: dict[str, np.ndarray]) -> None:
    x = np.arange(0, np.nanmax([each[:, 0] for each in paths.values()]) + 5)
    centres, directions = roads.centre(x[:, None].repeat(UNSEEN_ROADS, axis=1))
    for road in range(5):
        shift = -32 * road  # metres
        centre, half = centres[:, road] + shift, roads.half_width[road] / np.cos(directions[:, road])
        axes.fill_between(x, centre - half, centre + half, color="lightgrey", linewidth=0)
        for index, (name, each) in enumerate(paths.items()):
            path = each[np.isfinite(each[:, 0, road]), :, road] + (0, shift)
            axes.plot(*path.T, f"C{index}", linewidth=1.2, label=None if road else name)
            if len(path) < ROAD_METRES:
                axes.plot(*path[-1], f"C{index}x")
    axes.set(xlabel="metres", yticks=[], ymargin=0.1)
    axes.legend(loc="upper right", fontsize=9, ncols=2)
