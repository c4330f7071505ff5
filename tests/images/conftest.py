import numpy as np
import pytest
from PIL import Image


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Noise with level or upright stripes."""
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for axis, name in enumerate(("level", "upright")):
        (folder / name).mkdir()
        for index in range(30):
            stripes = 120 * ((np.indices((12, 12, 3))[axis] + index) % 4 < 2)
            pixels = rng.integers(0, 120, stripes.shape) + stripes
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.png")
    return folder


@pytest.fixture
def on_photos(train, photos):
    quiet = "logging.tensorboard=false", "logging.figures=false", "logging.monte_carlo=none"
    return lambda *overrides: train("data=images", f"data.path='{photos}'", *quiet, *overrides)
