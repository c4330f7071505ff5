"""One of Hydra's jobs, composed and checked."""

import json
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf._utils import OmegaConfDumper

from chainrule.config.keys import replaced
from chainrule.config.schema import Config
from chainrule.data import data_label


@dataclass(frozen=True)
class Job:
    config: Config
    overrides: list[str]
    tree: dict[str, Any]  # as composed, with interpolations left in
    hydra: dict[str, Any]  # Hydra's own config. Jobs share the parts of both that are equal.

    @cached_property
    def choices(self) -> dict[str, str]:
        return {
            key: option
            for key, option in self.hydra["runtime"]["choices"].items()
            if not key.startswith("hydra/")
        }

    @cached_property
    def overridden(self) -> list[str]:
        return list(dict.fromkeys(override.partition("=")[0].lstrip("+~") for override in self.overrides))

    @property
    def sweep_folder(self) -> Path:
        config, experiment = self.config, self.choices.get("experiment")
        name = config.name or (
            Path(experiment).name if experiment else f"{data_label(config.data)}-{config.model.name}"
        )
        return Path(config.output_dir).expanduser() / name

    def hydra_files(self, folder: Path) -> dict[str, str]:
        hydra = replaced(self.hydra, "runtime.output_dir", str(folder.absolute()))
        return {
            "config.yaml": _to_yaml(self.tree, depth=1),
            "hydra.yaml": _to_yaml({"hydra": hydra}, depth=3),
            "overrides.yaml": _dump(json.dumps(self.overrides), ""),
        }


class _Dumper(yaml.CSafeDumper):
    """libyaml's speed, with OmegaConf's quotes around text that would read back as a number."""


_Dumper.add_representer(str, OmegaConfDumper.str_representer)  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _dump(as_json: str, indent: str) -> str:
    text = yaml.dump(json.loads(as_json), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    return "".join(indent + line for line in text.splitlines(keepends=True))


def _to_yaml(tree: dict[str, Any], depth: int, indent: str = "") -> str:
    """Piece by piece, since the jobs of a sweep differ in very few pieces."""
    return "".join(
        f"{indent}{key}:\n{_to_yaml(value, depth - 1, indent + '  ')}"
        if depth > 1 and value and isinstance(value, dict)
        else _dump(json.dumps({key: value}), indent)
        for key, value in tree.items()
    )
