"""Driving in closed loop: what a driver sees next follows from how it has steered so far."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from chainrule.data.generated.roads import Roads

STEP = 1.0  # metres between two looks at the road
STEPS = 300
HALF_CAR = 0.8  # a car has left the road once a wheel has

Driver = Callable[[np.ndarray], np.ndarray]  # camera images → the curvature to steer


@dataclass(frozen=True)
class Trip:
    paths: np.ndarray  # (steps, 2, roads): x and y, which are NaN once a car has left its road
    metres: np.ndarray  # (roads,) driven on the road

    @property
    def stayed_on(self) -> np.ndarray:
        return self.metres == STEPS * STEP


def drive(driver: Driver, roads: Roads, noise: float, rng: np.random.RandomState) -> Trip:
    """One car on each road, each starting on the centre line."""
    cars = roads.centred_cars()
    paths = np.full((STEPS, 2, len(cars.x)), np.nan)
    on_road, metres = np.ones(len(cars.x), bool), np.zeros(len(cars.x))
    for step in range(STEPS):
        cars = cars.moved(driver(roads.camera(cars, noise, rng)), STEP)
        paths[step][:, on_road] = cars.x[on_road], cars.y[on_road]
        on_road &= roads.margin(cars.x, cars.y) >= HALF_CAR
        metres += STEP * on_road
        if not on_road.any():
            break
    return Trip(paths, metres)
