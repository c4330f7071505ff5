import numpy as np
import pytest

from chainrule.data.generated.roads import STEERING, Cars, Roads
from chainrule.presets.closed_loop import HALF_CAR, STEP, STEPS, drive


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
    for _ in range(STEPS):
        curvature = roads.right_curvature(cars)
        assert np.all(abs(curvature) < STEERING.max())
        cars = cars.moved(curvature, STEP)
        assert np.all(roads.margin(cars.x, cars.y) > HALF_CAR)


def test_a_car_that_goes_straight_leaves_every_road_and_its_path_ends_there(roads):
    trip = drive(lambda images: np.zeros(len(images)), roads, 0, np.random.RandomState(0))
    assert not trip.stayed_on.any()
    last_steps = np.isfinite(trip.paths[:, 0]).sum(0) - 1
    np.testing.assert_array_equal(last_steps * STEP, trip.metres)
    x, y = trip.paths[last_steps, :, np.arange(20)].T
    assert np.all(roads.margin(x, y) < HALF_CAR)
