import numpy as np
import pytest

from chainrule.data.generated import STEERING, Cars, Roads
from chainrule.presets.published import HALF_CAR, ROAD_METRES, drive


@pytest.fixture
def roads():
    return Roads.random(20, np.random.RandomState(0))


def test_constant_steering_drives_a_circle():
    cars = Cars(*np.zeros((3, 1)))
    for _ in range(100):
        cars = cars.moved(np.array([0.1]), np.pi / 10)
    assert (cars.x[0], cars.y[0], cars.heading[0]) == pytest.approx((0, 20, np.pi), abs=0.01)


def test_the_steering_that_is_taught_keeps_a_car_on_the_road(roads):
    cars = roads.centred_cars()
    for _ in range(ROAD_METRES):
        curvature = roads.right_curvature(cars)
        assert np.all(abs(curvature) < STEERING.max())
        cars = cars.moved(curvature, 1.0)
        assert np.all(roads.margin(cars.x, cars.y) > HALF_CAR)


def test_a_car_that_goes_straight_leaves_every_road_and_its_path_ends_there(roads):
    paths, metres = drive(lambda images: np.zeros(len(images)), roads, 0, np.random.RandomState(0))
    assert np.all(metres < ROAD_METRES)
    last_steps = np.isfinite(paths[:, 0]).sum(0) - 1
    np.testing.assert_array_equal(last_steps, metres)
    x, y = paths[last_steps, :, np.arange(20)].T
    assert np.all(roads.margin(x, y) < HALF_CAR)
