"""Composing many jobs quickly.

Hydra takes longer to compose a job than a small run takes to train. So it composes once for each distinct
choice of groups, and plain `key=value` overrides are applied to that result.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from hydra._internal.config_loader_impl import get_overrides_dirname
from hydra.conf import HydraConf
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from omegaconf import DictConfig, OmegaConf, open_dict

from chainrule.config.check import check
from chainrule.config.keys import flatten, replaced
from chainrule.sweep.job import Job


def _plain(config: Any, resolve: bool = False) -> Any:
    return OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve, enum_to_str=True)


def full_config(tree: dict[str, Any], hydra: dict[str, Any]) -> DictConfig:
    """A job as Hydra would have composed it."""
    config = OmegaConf.create({**tree, "hydra": OmegaConf.structured(HydraConf)})
    with open_dict(config.hydra):
        config.hydra.merge_with(hydra)
    return config


def _job(tree: dict[str, Any], hydra: dict[str, Any]) -> Job:
    resolved, text = tree, json.dumps(tree, default=str)
    if "${hydra" in text:  # needs this job's own HydraConfig
        before, config = HydraConfig.instance().cfg, full_config(tree, hydra)
        HydraConfig.instance().set_config(config)
        try:
            resolved = _plain(OmegaConf.masked_copy(config, list(tree)), resolve=True)
        finally:
            HydraConfig.instance().cfg = before
    elif "${" in text or "???" in text:
        resolved = _plain(OmegaConf.create(tree), resolve=True)
    return Job(check(resolved), hydra["overrides"]["task"], tree, hydra)


def current_job(config: DictConfig) -> Job:
    """The job that Hydra itself composed, and is now running."""
    return _job(_plain(config), _plain(HydraConfig.get()))


class Composer:
    def __init__(self, loader: ConfigLoader, master: DictConfig) -> None:
        self.loader, self.master = loader, master
        self._parse = lru_cache(maxsize=None)(OverridesParser.create(loader).parse_override)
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

    def compose(self, overrides: Sequence[str], number: int) -> Job:
        parsed = [self._parse(override) for override in overrides]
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
        return _job(tree, replaced({**hydra, "job": job}, "overrides.task", list(overrides)))
