"""Running a vision model of the transformers library. Only this file imports it, and torch with it."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from chainrule.data.encoder import settings, silenced
from chainrule.errors import UserError, first_line, import_extra

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def _loaded(folder: Path, name: str) -> tuple[Any, bool]:
    """The network without its classifier, and whether its pooling layer is the trained one."""
    transformers, config = import_extra("transformers", "pretrained"), settings(folder, name)[0]
    if config.get("model_type") not in transformers.CONFIG_MAPPING or "quantization_config" in config:
        raise UserError(
            f"data.encoder={name} needs code that transformers does not hold, and none is run. "
            "Use a model such as facebook/dinov2-small or microsoft/resnet-50."
        )
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        with silenced("transformers"), torch.random.fork_rng(devices=[]):
            network, found = transformers.AutoModel.from_pretrained(
                folder,
                use_safetensors=True,
                trust_remote_code=False,
                attn_implementation="eager",  # a config could name a kernel to download
                local_files_only=True,
                dtype=torch.float32,
                output_loading_info=True,
            )
    except Exception as error:  # the library's, on files that are the user's
        raise UserError(
            f"data.encoder={name} cannot be loaded ({first_line(error)}). Replace the files in {folder}."
        ) from None
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()
    # The library fills what is missing at random. A classifier's file often lacks the pooler, so do without.
    if missing := sorted(key for key in found["missing_keys"] if "pooler" not in key):
        raise UserError(
            f"data.encoder={name} has no weights for {missing[0]}. Replace the files in {folder}."
        )
    network = getattr(network, "vision_model", network)  # of one that also reads text
    if "pixel_values" not in inspect.signature(network.forward).parameters:
        raise UserError(f"data.encoder={name} takes no images. Use a model such as facebook/dinov2-small.")
    return network.eval(), not found["missing_keys"]


@lru_cache(maxsize=2)
def network_in(folder: Path, name: str, digest: str) -> Callable[[np.ndarray], np.ndarray]:
    """From (images, channels, height, width) bytes to (images, features). A new `digest` loads it anew."""
    (network, pools), device = _loaded(folder, name), "cuda" if torch.cuda.is_available() else "cpu"
    network.to(device)
    preparation = _IMAGENET | settings(folder, name)[1]
    any_size = {"interpolate_pos_encoding"} & inspect.signature(network.forward).parameters.keys()

    @torch.inference_mode()
    def features(images: np.ndarray) -> np.ndarray:
        try:
            x = torch.from_numpy(images).to(device, memory_format=torch.channels_last) / 255
            if preparation.get("do_normalize", True):
                mean, std = (x.new_tensor(preparation[key]).view(-1, 1, 1)[: x.shape[1]] for key in _IMAGENET)
                x = (x - mean) / std
            output = network(pixel_values=x, **dict.fromkeys(any_size, True))
            if (pooled := output.get("pooler_output")) is None or not pools:
                last = output["last_hidden_state"]
                pooled = last.mean((2, 3)) if last.ndim == 4 else last[:, 0]  # a feature map, or tokens
        except Exception as error:
            raise UserError(
                f"data.encoder={name} fails on images of {images.shape[2]} × {images.shape[3]} pixels "
                f"({first_line(error)}). Set another data.image_size."
            ) from None
        if not pooled.isfinite().all():
            raise UserError(f"data.encoder={name} gives features that are not finite. Replace its weights.")
        return pooled.flatten(1).cpu().numpy().copy()  # a view would keep every token alive

    return features
