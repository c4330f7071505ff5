"""A network that steers from camera images: scored on snapshots, then left to drive on unseen roads."""

from dataclasses import replace
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from chainrule.build import build_predictor
from chainrule.data.generated.roads import STEERING, Roads
from chainrule.presets.closed_loop import STEP, STEPS, Trip, drive
from chainrule.presets.lesson import Evidence, Lesson, held_out, in_own_units, ranked
from chainrule.presets.panels import line_plot, panel
from chainrule.report.trained import TrainedRun

UNSEEN_ROADS = 20
_NEAR = 2  # steering units
_DRAWN_ROADS = 5
_SPACING = 32  # metres between two roads in the picture


def teach(evidence: Evidence) -> Lesson:
    evidence.require_data("roads")
    run = evidence.trained(ranked(evidence.runs)[0])
    config = run.record.config
    networks = {
        "trained": run,
        "untrained": replace(run, predictor=build_predictor([config], run.dataset.problem)),
    }
    test = held_out(run)
    wanted = in_own_units(run, test.y)
    # Another stream than the data's, so that none of these roads was in a snapshot.
    rng = np.random.RandomState([run.record.value("data.draw_seed"), 1])
    roads = Roads.random(UNSEEN_ROADS, rng)

    table, trips = [], {}
    for name, network in networks.items():
        misses = np.abs(_outputs(network, test.x).argmax(1) - wanted.argmax(1))
        trip = trips[name] = drive(partial(_steer, network), roads, run.record.value("data.noise"), rng)
        table.append(
            {"network": name, "within two units": np.mean(misses <= _NEAR)}
            | {"roads completed": trip.stayed_on.sum(), "mean metres": trip.metres.mean()}
        )
    units = np.arange(len(STEERING))
    hills = {"target": (units, wanted[0]), "network": (units, _outputs(run, test.x[:1])[0])}
    steering = line_plot("The steering for it", hills, ".-", xlabel="output unit, from left to right")
    caption = (
        f"Steering on {len(test):,} test images, then {UNSEEN_ROADS} unseen roads of {STEPS * STEP:g} m."
    )
    return Lesson(caption, table, [_snapshot(test.x[0, 0]), steering, _map(roads, trips)], across=3)


def _outputs(run: TrainedRun, images: np.ndarray) -> np.ndarray:
    return in_own_units(run, run.predict(images))


def _steer(run: TrainedRun, images: np.ndarray) -> np.ndarray:
    return STEERING[_outputs(run, images).argmax(1)]


def _snapshot(image: np.ndarray) -> Figure:
    figure, axes = panel("A test image")
    axes.imshow(image, cmap="gray", vmin=0, vmax=255)
    axes.set_axis_off()
    return figure


def _map(roads: Roads, trips: dict[str, Trip]) -> Figure:
    figure, axes = panel(
        f"The first {_DRAWN_ROADS} unseen roads, not to scale\n× is where a wheel left the road"
    )
    x = np.arange(0, np.nanmax([trip.paths[:, 0] for trip in trips.values()]) + 5)
    centres, directions = roads.centre(x[:, None].repeat(UNSEEN_ROADS, axis=1))
    for road in range(_DRAWN_ROADS):
        shift = -_SPACING * road
        centre, half = centres[:, road] + shift, roads.half_width[road] / np.cos(directions[:, road])
        axes.fill_between(x, centre - half, centre + half, color="lightgrey", linewidth=0)
        for index, (name, trip) in enumerate(trips.items()):
            path = trip.paths[np.isfinite(trip.paths[:, 0, road]), :, road] + (0, shift)
            axes.plot(*path.T, f"C{index}", linewidth=1.2, label=None if road else name)
            if not trip.stayed_on[road]:
                axes.plot(*path[-1], f"C{index}x")
    axes.set(xlabel="metres", yticks=[])
    axes.set_ymargin(0.1)
    axes.legend(loc="upper right", fontsize=9, ncols=2)
    return figure
