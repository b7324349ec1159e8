"""Pretrained image networks from timm, and images as they expect them."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fednbo.errors import InputError, suggestion
from fednbo.extras import require
from fednbo.schema import Array

if TYPE_CHECKING:
    from PIL.Image import Image

WEIGHTS = "model.safetensors"


def fetch_backbone(name: str) -> str:
    """The file of its weights. A copy in the hub's cache is used without touching the network."""
    timm, hub = require("timm", "vision"), require("huggingface_hub", "vision")
    known = timm.list_pretrained()
    if name not in known:  # with its tag, since timm's default weights change between releases
        tagged = [each for each in known if each.partition(".")[0] == name.partition(".")[0]]
        hint = suggestion(name, tagged) if tagged else "See timm.list_pretrained()."
        raise InputError(f"timm has no pretrained weights named '{name}'. {hint}")
    repository = timm.get_pretrained_cfg(name).hf_hub_id
    if isinstance(cached := hub.try_to_load_from_cache(repository, WEIGHTS), str):
        return cached
    try:
        return str(hub.hf_hub_download(repository, WEIGHTS))
    except Exception as error:  # the hub passes on the errors of whichever HTTP client it uses
        raise InputError(
            f"Cannot download the weights of '{name}' ({str(error).splitlines()[0]}). Run "
            f"`hf download {repository}` where there is a network, and set HF_HOME to that cache."
        ) from None


@lru_cache(maxsize=4)
def load_backbone(name: str) -> Any:
    """Frozen, in eval mode and without its classifier. It is shared: copy what you change."""
    overlay = {"file": fetch_backbone(name)}
    # Building draws random numbers, and a caller's stream must not depend on who loaded first.
    with torch.random.fork_rng(devices=[]):
        model = require("timm", "vision").create_model(
            name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0
        )
    return model.eval().requires_grad_(False)


def pixels_for(backbone: Any, images: Sequence["Image"], size: int) -> Tensor:
    """[images, 3, size, size]: each whole image, resized and scaled as in pretraining."""
    return normalise_pixels(backbone, torch.from_numpy(resize_images(images, size)))


def resize_images(images: Iterable["Image"], size: int) -> Array:
    """uint8 [images, 3, size, size], with the channels last in memory."""
    resized = [np.asarray(image.convert("RGB").resize((size, size))) for image in images]
    return np.stack(resized).transpose(0, 3, 1, 2)


def normalise_pixels(backbone: Any, pixels: Tensor) -> Tensor:
    """Scale uint8 `pixels` [images, 3, height, width] as in pretraining, on their device."""
    statistics = [backbone.pretrained_cfg[key] for key in ("mean", "std")]
    mean, std = torch.tensor(statistics, device=pixels.device)[..., None, None]
    return pixels.contiguous(memory_format=torch.channels_last).div(255).sub_(mean).div_(std)
