"""ImageNet networks whose early blocks are frozen, and whose late blocks and head train."""

import io
from copy import deepcopy
from functools import lru_cache
from typing import Annotated

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor, nn

from fednbo.backbones import fetch_backbone, load_backbone, normalise_pixels, resize_images
from fednbo.errors import InputError, suggestion
from fednbo.extras import require
from fednbo.models.base import Architecture
from fednbo.models.encoder import Encoder
from fednbo.schema import Array, Modality
from fednbo.training import Inputs

FAMILIES = ("ResNet", "MobileNetV3", "EfficientNet")  # these run their parts one after another
CPU_ROWS = 4  # the early maps of more would overflow the processor's cache
Size = Annotated[int, Field(ge=32, le=1024)]


class FrozenPrefix(Encoder):
    """The feature maps that enter the part named `until`."""

    reads = "image"
    gpu_batch_rows = 64
    allows_bfloat16 = True

    backbone: str
    until: str
    size: Size

    def fetch(self) -> None:
        fetch_backbone(self.backbone)
        with torch.device("meta"):
            cut(require("timm", "vision").create_model(self.backbone), self.until)

    def preprocess(self, values: Array) -> Array:
        """Decode and resize to uint8 [rows, 3, size, size]."""
        if values.dtype == np.uint8 and values.shape[1:] == (3, self.size, self.size):
            return values
        return resize_images(map(_image, values), self.size)

    def encode(self, values: Array, modality: Modality, device: torch.device) -> Tensor:
        # `torch.from_numpy` rejects the negative strides that a caller's array may have.
        resized = torch.from_numpy(self.preprocess(values).copy(order="K"))
        pixels = normalise_pixels(load_backbone(self.backbone), resized.to(device))
        prefix = _prefix(self.backbone, self.until, device)
        parts = pixels.split(CPU_ROWS) if device.type == "cpu" else [pixels]
        # By default cuDNN convolves in TF32, which keeps no more digits than half precision.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return torch.cat([prefix(part) for part in parts]).contiguous()


class Pretrained(Architecture):
    """A linear head reads the pooled maps, beside any other modality such as landmarks."""

    backbone: str
    train_from: str  # the first part that trains, as timm names it
    size: Size = 224  # images are resized to this many pixels a side

    @property
    def encoder(self) -> FrozenPrefix:
        return FrozenPrefix(backbone=self.backbone, until=self.train_from, size=self.size)

    def join(self, features: dict[str, Tensor]) -> Inputs:
        maps = [values for values in features.values() if values.ndim == 4]
        if len(maps) != 1:
            raise InputError(
                f"'{self.backbone}' reads exactly one image, but of {', '.join(features)} it is "
                f"given {len(maps)}. Change roles.modalities, or choose another model."
            )
        beside = [values.flatten(1) for values in features.values() if values.ndim != 4]
        return {"maps": maps[0]} | ({"beside": torch.cat(beside, dim=1)} if beside else {})

    def build(self, example: Inputs, outputs: int) -> nn.Module:
        if not isinstance(example, dict):
            raise TypeError("A pretrained model reads what its `encode` gives.")
        backbone = load_backbone(self.backbone)
        blocks = deepcopy(cut(backbone, self.train_from)[1])
        for part in blocks.modules():
            for parameter in part.parameters(recurse=False):
                parameter.requires_grad_(not isinstance(part, nn.BatchNorm2d))
        beside = example["beside"].shape[1] if "beside" in example else 0
        return LateBlocks(blocks, nn.Linear(backbone.num_features + beside, outputs))


class ResNet18(Pretrained):
    backbone: str = "resnet18.a1_in1k"
    train_from: str = "layer4"


class MobileNetV3Small(Pretrained):
    backbone: str = "mobilenetv3_small_100.lamb_in1k"
    train_from: str = "blocks.4"  # torchvision's features 9–12


class EfficientNetB0(Pretrained):
    backbone: str = "efficientnet_b0.ra_in1k"
    train_from: str = "blocks.5"  # torchvision's features 6–8


class LateBlocks(nn.Module):
    def __init__(self, blocks: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.blocks, self.head = blocks, head

    def train(self, mode: bool = True) -> "LateBlocks":
        """BatchNorm keeps ImageNet's statistics; a handful of rows cannot estimate new ones."""
        super().train(mode)
        self.blocks.eval()
        return self

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        # Channels last makes the depthwise gradients three times as fast on a CPU.
        maps = inputs["maps"].clone(memory_format=torch.channels_last)
        pooled = self.blocks(maps).mean((2, 3))
        if "beside" in inputs:
            pooled = torch.cat([pooled, inputs["beside"]], dim=1)
        logits: Tensor = self.head(pooled)
        return logits


def cut(backbone: nn.Module, name: str) -> tuple[nn.Sequential, nn.Sequential]:
    """The parts before `name`, and those from it up to the pooling."""
    if (family := type(backbone).__name__) not in FAMILIES:
        raise InputError(f"A {family} cannot be cut into blocks. Choose a {' or '.join(FAMILIES)}.")
    parts: dict[str, nn.Module] = {}
    for own, part in backbone.named_children():
        if own == "blocks":
            parts |= {f"blocks.{stage}": blocks for stage, blocks in part.named_children()}
        else:
            parts[own] = part
        if own == "global_pool":
            break
    if name not in parts:
        raise InputError(f"train_from: this {family} has no '{name}'. {suggestion(name, parts)}")
    place, ordered = list(parts).index(name), list(parts.values())
    return nn.Sequential(*ordered[:place]), nn.Sequential(*ordered[place:-1])


@lru_cache(maxsize=4)
def _prefix(backbone: str, until: str, device: torch.device) -> nn.Module:
    prefix = deepcopy(cut(load_backbone(backbone), until)[0])
    return prefix.to(device)


def _image(row: bytes | Array) -> Image.Image:
    if isinstance(row, bytes):
        try:
            # A handoff comes from someone else, and some of Pillow's formats run other programs.
            return Image.open(io.BytesIO(row), formats=("JPEG", "PNG", "WEBP")).convert("RGB")
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            raise InputError(
                "An input is not a whole JPEG, PNG or WebP file. Replace it."
            ) from None
    if row.dtype != np.uint8 or row.ndim != 3 or len(row) not in (1, 3):
        raise InputError(
            f"A pretrained model reads image files, or uint8 [1 or 3, height, width], not "
            f"{row.dtype} {list(row.shape)}. Convert the images, or choose 'cnn'."
        )
    return Image.fromarray(row[0] if len(row) == 1 else row.transpose(1, 2, 0))
