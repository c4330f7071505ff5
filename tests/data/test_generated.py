from dataclasses import replace

import numpy as np
import pytest

from chainrule import UserError
from chainrule.data import fingerprint, load_dataset
from chainrule.data.generated import HEIGHT, STEERING, WIDTH, Roads, hill
from chainrule.data.loading import source_of

DRAWN = ["bumps", "moons", "regions", "roads", "temporal_xor"]


@pytest.fixture
def examples(compose):
    def read(name, *overrides):
        config = compose(f"data={name}", *overrides).data
        return source_of(config).read(config)

    return read


@pytest.mark.parametrize("name", DRAWN)
def test_a_set_depends_on_its_draw_seed_and_not_on_the_runs(compose, examples, name):
    config = compose(f"data={name}", "data.rows=50").data
    assert fingerprint(config) != fingerprint(config.model_copy(update={"draw_seed": 1}))
    first, again = source_of(config).read(config), examples(name, "data.rows=50", "seed=7")
    assert len(first.y) == 50
    np.testing.assert_array_equal(first.x, again.x)
    np.testing.assert_array_equal(first.y, again.y)


def test_the_gates_are_their_truth_tables(examples):
    gates = examples("gates")
    assert gates.x.tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert dict(zip(gates.targets.names, gates.y.T.tolist(), strict=True)) == {
        "and": [0, 0, 0, 1],
        "or": [0, 1, 1, 1],
        "not": [1, 1, 0, 0],
        "xor": [0, 1, 1, 0],
    }


def test_a_single_gate_is_two_classes_and_all_its_rows_train(compose):
    dataset = load_dataset(compose("data=xor").data)
    assert dataset.problem.task == "classification"
    assert dataset.train.y.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(("shape", "area"), [("half_plane", 1.8), ("convex", 1.28), ("union", 1.8225)])
def test_a_region_covers_its_share_of_the_square(examples, shape, area):
    regions = examples("regions", f"data.shape={shape}", "data.rows=40000")
    assert regions.y.mean() == pytest.approx(area / 4, abs=0.01)


def test_moons_without_noise_lie_on_two_circles(examples):
    moons = examples("moons", "data.noise=0")
    centres = np.array([(-0.5, -0.25), (0.5, 0.25)])[moons.y]
    np.testing.assert_allclose(np.linalg.norm(moons.x - centres, axis=1), 1)


def test_noise_on_the_surface_has_the_deviation_asked_for(examples):
    errors = examples("bumps", "data.noise=0.2").y - examples("bumps").y
    assert errors.std() == pytest.approx(0.2, rel=0.05)


def test_only_every_third_bit_follows_from_the_two_before(examples):
    stream = examples("temporal_xor")
    np.testing.assert_array_equal(stream.x[1:, -1], stream.y[:-1])
    is_xor = stream.y == stream.x[:, -1] ^ stream.x[:, -2]
    shares = [is_xor[stream.rows % 3 == phase].mean() for phase in range(3)]
    assert shares == [pytest.approx(0.5, abs=0.03), pytest.approx(0.5, abs=0.03), 1]


def test_the_test_stream_comes_after_the_training_stream(compose):
    dataset = load_dataset(compose("data=temporal_xor").data)
    assert (
        dataset.train.rows.max() < dataset.val.rows.min() <= dataset.val.rows.max() < dataset.test.rows.min()
    )


@pytest.mark.parametrize("side", [1, -1])
def test_a_car_that_is_off_to_one_side_sees_the_road_on_the_other_and_steers_there(side):
    rng = np.random.RandomState(0)
    roads = Roads.random(20, rng)
    centred = roads.centred_cars()
    aside = replace(centred, y=centred.y + side)  # y grows to the left

    def road_column(cars):
        images = roads.camera(cars, 0, rng)
        assert images.shape == (20, 1, HEIGHT, WIDTH)
        nearest = images[:, 0, -1] / 255 > (roads.verge + roads.surface)[:, None] / 2
        return nearest @ np.arange(WIDTH) / nearest.sum(1)

    assert np.all(side * (road_column(aside) - road_column(centred)) > 0)
    assert np.all(side * (roads.right_curvature(aside) - roads.right_curvature(centred)) < 0)


def test_a_hill_peaks_at_its_unit_or_at_the_sharpest_turn():
    hills = hill(np.array([STEERING[7], 0, -1]))
    assert hills.argmax(1).tolist() == [7, 22, 44]
    np.testing.assert_allclose(hills[1, 20:25], np.exp([-0.5, -0.125, 0, -0.125, -0.5]))


def test_no_fixed_steering_is_near_most_roads(examples):
    units = examples("roads", "data.rows=500").y.argmax(1)
    assert max(np.mean(abs(units - unit) <= 2) for unit in range(len(STEERING))) < 0.3


def test_more_rows_than_fit_in_memory_are_refused(examples):
    with pytest.raises(UserError, match=r"Lower data\.rows"):
        examples("roads", f"data.rows={10**10}")
