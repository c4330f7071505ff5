"""The README's examples, run in their order in one empty folder, with their training cut short."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import chainrule
from chainrule import cli

README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
SKIPPED = ("scripts/", "source ", "pip ", "git ", "cd ", "tensorboard ")  # set-up, and a server
SHORT = {"trainer.max_epochs": 2, "trainer.compile": "false"}


def shortened(words):
    given = {word.partition("=")[0] for word in words}
    short = SHORT | ({"search.trials": 2} if "search=portfolio" in words else {})
    return [*words, *(f"{key}={value}" for key, value in short.items() if key not in given)]


def write_penguins():
    """Random birds with the columns of the Palmer penguins."""
    rng = np.random.default_rng(0)
    kind = np.arange(120) % 3
    sizes = {"bill_length_mm": 40, "bill_depth_mm": 17, "flipper_length_mm": 190, "body_mass_g": 3800}
    birds = pd.DataFrame(
        {
            "species": np.array(["Adelie", "Chinstrap", "Gentoo"])[kind],
            "island": rng.choice(["Biscoe", "Dream", "Torgersen"], len(kind)),
            **{name: rng.normal(size + size * kind / 10, size / 20).round(1) for name, size in sizes.items()},
            "sex": rng.choice(["female", "male"], len(kind)),
            "year": rng.integers(2007, 2010, len(kind)),
        }
    )
    birds[:100].to_csv("penguins.csv", index=False)
    birds[100:].to_csv("new.csv", index=False)


def write_photos():
    rng = np.random.default_rng(0)
    for index in range(20):
        (folder := Path("photos", ("cat", "dog")[index % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(folder / f"{index}.png")


def test_every_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_penguins()
    write_photos()
    train = chainrule.train
    monkeypatch.setattr(chainrule, "train", lambda *words, **options: train(*shortened(words), **options))

    blocks, names = re.findall(r"^```(sh|python)\n(.*?)^```", README, re.MULTILINE | re.DOTALL), {}
    assert {language for language, _ in blocks} == {"sh", "python"}
    for language, code in blocks:
        if language == "python":
            exec(compile(code, "README.md", "exec"), names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if (words := shlex.split(line, comments=True)) and not line.startswith(SKIPPED):
                assert words[0] == "chainrule", line
                status = cli.run(shortened(words[1:]) if words[1] == "train" else words[1:])
                errors = capsys.readouterr().err
                assert status == 0 and "Could not" not in errors, f"{line}\n{errors}"
