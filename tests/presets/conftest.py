import pandas as pd
import pytest


@pytest.fixture
def lesson(train, sweep):
    """Train a preset, and read the table that it ends in."""

    def run(preset, *overrides):
        results = train(f"experiment={preset}", "logging.tensorboard=false", *overrides)
        assert set(results["status"]) == {"finished"}
        (picture,) = (sweep / "summary").glob("lesson-*.png")
        assert picture.stat().st_size > 10_000  # a blank page packs smaller
        return pd.read_csv(sweep / "summary" / "lesson.csv")

    return run
