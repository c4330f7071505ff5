import itertools
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import chainrule
from chainrule.inference.predict import predict_file

QUIET = ("logging.tensorboard=false", "logging.figures=false", "logging.monte_carlo=none")
TARGETS = {
    "class": "plan",
    "binary": "tag_old",
    "amount": "spend",
    "amounts": "[spend,age]",
    "labels": "tag_*",
}


@pytest.fixture(scope="package")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("inference")


@pytest.fixture(scope="package")
def people(home):
    rng, rows = np.random.default_rng(0), 200
    age, city = rng.normal(40, 12, rows).round(1), rng.choice(["Lima", "Oslo", "Quito"], rows)
    frame = pd.DataFrame(
        {
            "id": [f"{row:05}" for row in range(rows)],
            "age": age,
            "height_cm": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(170, 9, rows).round(1)),
            "city": city,
            "joined": pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(0, 800, rows), "D"),
            "plan": np.where(
                city == "Oslo", "Gold", np.where(age + rng.normal(0, 5, rows) > 40, "Plus", "Basic")
            ),
            "spend": (1000 + 50 * age + rng.normal(0, 100, rows)).round(),
            "tag_old": np.where(age > 45, "yes", "no"),
            "tag_south": (city != "Oslo").astype(int),
        }
    )
    frame.to_csv(home / "people.csv", index=False)
    return frame


@pytest.fixture(scope="package")
def trained(home):
    """A short sweep's folder, results and test rows. Each is trained once."""
    sweeps, numbers = {}, itertools.count()

    def train(*overrides):
        if overrides not in sweeps:
            folder = home / f"sweep{next(numbers)}"
            place = f"output_dir='{home}'", f"name={folder.name}"
            results = chainrule.train(*place, "trainer.max_epochs=6", "optim.lr=0.01", *QUIET, *overrides)
            records = [pd.read_csv(path) for path in folder.glob("splits/*.csv")]
            held_out = records[0].query("split == 'test'").iloc[:, 0].to_numpy() if records else None
            sweeps[overrides] = SimpleNamespace(folder=folder, results=results, test_rows=held_out)
        return sweeps[overrides]

    return train


@pytest.fixture(scope="package")
def on_people(trained, people, home):
    def train(target="class", *overrides):
        data = ("data=table", f"data.path='{home / 'people.csv'}'", f"data.target={TARGETS[target]}")
        return trained(*data, *overrides)

    return train


@pytest.fixture(scope="package")
def on_photos(trained, home):
    rng = np.random.default_rng(0)
    for channel, name in enumerate(("red", "green")):
        (home / "photos" / name).mkdir(parents=True)
        for index in range(20):
            pixels = rng.integers(0, 150, (10 + index, 14, 3), np.uint8)
            pixels[..., channel] += 60
            Image.fromarray(pixels).save(home / "photos" / name / f"{index}.png")
    data = ("data=images", f"data.path='{home / 'photos'}'", "data.image_size=8")
    return trained(*data, "model=cnn", "model.channels=[4]", "model.hidden=[8]", "model.batch_norm=true")


@pytest.fixture
def predict(tmp_path):
    """`chainrule predict` on a path, text or a DataFrame. Returns the output, and the printed lines."""

    def run(folder, source, ensemble=None, keep=(), settings=(), threshold=None, **read):
        if isinstance(source, pd.DataFrame):
            source = source.to_csv(index=False)
        if isinstance(source, str):
            (tmp_path / "new.csv").write_bytes(source.encode())
            source = tmp_path / "new.csv"
        lines = predict_file(
            folder, source, tmp_path / "out.csv", ensemble, keep, settings, threshold=threshold
        )
        return pd.read_csv(tmp_path / "out.csv", **read), "\n".join(lines)

    return run
