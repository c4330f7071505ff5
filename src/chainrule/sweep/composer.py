"""Composing many runs quickly, and leaving each the files that Hydra would.

Hydra takes longer to compose a job than a small run takes to train. So it composes once for each distinct
choice of groups, and plain `key=value` overrides are applied to that result.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import get_overrides_dirname
from hydra.conf import HydraConf
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf._utils import OmegaConfDumper

from chainrule.config.check import check
from chainrule.config.keys import flatten, replaced
from chainrule.runs.files import write_whole
from chainrule.runs.run import Run


def _plain(config: Any, resolve: bool = False) -> Any:
    return OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve, enum_to_str=True)


def full_config(composed: dict[str, Any]) -> DictConfig:
    """A job as Hydra would have composed it."""
    config = OmegaConf.create({**composed, "hydra": OmegaConf.structured(HydraConf)})
    with open_dict(config.hydra):
        config.hydra.merge_with(composed["hydra"])
    return config


def _run(tree: dict[str, Any], hydra: dict[str, Any]) -> Run:
    resolved, text, composed = tree, json.dumps(tree, default=str), {**tree, "hydra": hydra}
    if "${hydra" in text:  # needs this job's own HydraConfig
        HydraConfig.instance().set_config(full := full_config(composed))
        resolved = _plain(OmegaConf.masked_copy(full, list(tree)), resolve=True)
    elif "${" in text or "???" in text:
        resolved = _plain(OmegaConf.create(tree), resolve=True)
    config = check(resolved)
    choices = {
        key: name
        for key, name in hydra["runtime"]["choices"].items()
        if not key.startswith(("hydra/", "recipe"))
    }
    keys = dict.fromkeys(line.partition("=")[0].lstrip("+~") for line in hydra["overrides"]["task"])
    run = Run(Path(), "", "", "", config.model_dump(), choices, list(keys), composed=composed)
    run.config = config
    return run


def current_run(config: DictConfig) -> Run:
    """Of the job that Hydra itself composed, and is now running."""
    return _run(_plain(config), _plain(HydraConfig.get()))


class Composer:
    def __init__(self, loader: ConfigLoader, master: DictConfig) -> None:
        self.loader, self.master = loader, master
        self.parse = lru_cache(maxsize=None)(OverridesParser.create(loader).parse_override)
        self._is_group = lru_cache(maxsize=None)(lambda key: bool(loader.get_group_options(key)))
        self._base = lru_cache(maxsize=256)(self._compose_with_hydra)

    def _compose_with_hydra(
        self, overrides: tuple[str, ...]
    ) -> tuple[dict[str, Any], dict[str, Any], set[str]]:
        tree = _plain(self.loader.load_sweep_config(self.master, list(overrides)))
        hydra = tree.pop("hydra")
        return tree, hydra, set(flatten(tree))

    def _is_simple(self, override: Override) -> bool:
        changes = override.type == OverrideType.CHANGE and override.package is None
        return (
            changes and not isinstance(override.value(), dict) and not self._is_group(override.key_or_group)
        )

    def preset_sweeps(self, overrides: Sequence[str]) -> dict[str, Any]:
        """The `hydra.sweeper.params` that a job's own choice of groups brings."""
        others = tuple(line for line in overrides if not self._is_simple(self.parse(line)))
        return self._base(others)[1]["sweeper"].get("params") or {}

    def compose(self, overrides: Sequence[str], number: int) -> Run:
        parsed = [self.parse(override) for override in overrides]
        simple = {override.key_or_group: override.value() for override in parsed if self._is_simple(override)}
        others = [override for override in parsed if not self._is_simple(override)]
        tree, hydra, leaves = self._base(tuple(str(override.input_line) for override in others))
        # Where two overrides touch one key their order counts, and an unknown key is Hydra's to refuse.
        touched = tuple(
            o.key_or_group
            for o in others
            if isinstance(o.value(), dict) or not self._is_group(o.key_or_group)
        )
        if all(key in leaves and not key.startswith(touched) for key in simple):
            for key, value in simple.items():
                tree = replaced(tree, key, value)
        else:
            tree, hydra, _ = self._base(tuple(overrides))

        style = hydra["job"]["config"]["override_dirname"]
        dirname = get_overrides_dirname(parsed, style["exclude_keys"], style["item_sep"], style["kv_sep"])
        job = {**hydra["job"], "override_dirname": dirname, "id": str(number), "num": number}
        return _run(tree, replaced({**hydra, "job": job}, "overrides.task", list(overrides)))


class _Dumper(yaml.CSafeDumper):
    """libyaml's speed, with OmegaConf's quotes around text that would read back as a number."""


_Dumper.add_representer(str, OmegaConfDumper.str_representer)  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _dump(as_json: str, indent: str) -> str:
    text = yaml.dump(json.loads(as_json), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    return "".join(indent + line for line in text.splitlines(keepends=True))


def _to_yaml(tree: dict[str, Any], depth: int, indent: str = "") -> str:
    """Piece by piece, since the runs of a sweep differ in very few pieces."""
    return "".join(
        f"{indent}{key}:\n{_to_yaml(value, depth - 1, indent + '  ')}"
        if depth > 1 and value and isinstance(value, dict)
        else _dump(json.dumps({key: value}), indent)
        for key, value in tree.items()
    )


def write_hydra_files(run: Run) -> None:
    tree, folder = dict(run.composed), run.folder / ".hydra"
    hydra = replaced(tree.pop("hydra"), "runtime.output_dir", str(run.folder.absolute()))
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / "config.yaml", _to_yaml(tree, depth=1).encode())
    write_whole(folder / "hydra.yaml", _to_yaml({"hydra": hydra}, depth=3).encode())
    write_whole(folder / "overrides.yaml", _dump(json.dumps(hydra["overrides"]["task"]), "").encode())
