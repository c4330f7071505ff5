"""The built-in conf/ as Hydra sees it: each file, over the schema's defaults for the keys that it brings."""

from hydra._internal.core_plugins import file_config_source
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf


class BuiltInSource(file_config_source.FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return "chainrule"

    def load_config(self, config_path: str) -> ConfigResult:
        from chainrule.config.defaults import option_defaults, shared_defaults

        result = super().load_config(config_path)
        group, is_global = config_path.rpartition("/")[0], result.header["package"] == "_global_"
        defaults = {} if group else shared_defaults()
        if group and (name := OmegaConf.select(result.config, f"{group}.name" if is_global else "name")):
            own = {"name": name, **option_defaults(group, name)}
            defaults = {group: own} if is_global else own
        result.config = OmegaConf.merge(defaults, result.config)
        return result
