"""Label-preserving changes, for inputs whose kind is known and that the model reads unchanged."""

from dataclasses import dataclass
from math import prod, radians

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fednbo.schema import Raw, Schema
from fednbo.training import Augmentation, Inputs

AXES = {"image": 2, "signal": 1}  # beside the channels

# The largest change at strength 1. Nothing is mirrored: that would turn b into d.
ROTATION, ZOOM, SHEAR, SHIFT = radians(12), 0.12, 0.15, 0.07  # SHIFT is a share of the side
TIME_SHIFT = 0.1  # a share of the window
SHORTEST_SIDE = 16  # resampling blurs a smaller image until it looks like no real one


@dataclass(frozen=True)
class Layout:
    """How to see a row of the model's input: as [channels, height, width] or [channels, time]."""

    shape: tuple[int, ...]

    def augmentation(self, strength: float) -> Augmentation | None:
        if not strength or min(self.shape[1:]) < SHORTEST_SIDE:
            return None
        if len(self.shape) == 3:
            return Augmentation(5, _ImageJitter(self.shape, strength), capturable=True)
        return Augmentation(1, _TimeShift(self.shape, strength), capturable=True)


def find_layout(raw: Raw, schema: Schema, encoded: Inputs) -> Layout | None:
    """A layout if `encoded` is these few `raw` images or signals, only rescaled and reshaped."""
    modalities = schema.modalities
    if any(each.kind not in AXES or each.storage != "array" for each in modalities.values()):
        return None
    extents = {each.shape[-AXES[each.kind] :] for each in modalities.values()}
    if len(extents) > 1 or not isinstance(encoded, Tensor) or not encoded.is_floating_point():
        return None
    rows, [extent] = len(encoded), extents
    channels = np.concatenate([raw[name].reshape(rows, -1, prod(extent)) for name in modalities], 1)
    if channels.size != encoded.numel():
        return None
    seen = encoded.detach().cpu().double().numpy().reshape(channels.shape)
    alike = all(_is_rescaled(channels[:, c], seen[:, c]) for c in range(channels.shape[1]))
    return Layout((channels.shape[1], *extent)) if alike else None


def _is_rescaled(before: np.ndarray, after: np.ndarray) -> bool:
    before, after = before.ravel().astype(np.float64), after.ravel()
    if before.std() == 0 or after.std() == 0:
        return bool(before.std() == after.std())
    return bool(abs(np.corrcoef(before, after)[0, 1]) > 0.9999)


@dataclass(frozen=True)
class _ImageJitter:
    shape: tuple[int, ...]
    strength: float

    def __call__(self, rows: Tensor, uniforms: Tensor) -> Tensor:
        _, height, width = self.shape
        turn, zoom, shear, right, down = ((2 * uniforms - 1) * self.strength).unbind(1)
        size, angle = 1 + ZOOM * zoom, ROTATION * turn
        cos, sin = size * angle.cos(), size * angle.sin()
        # Sampling coordinates run from −1 to 1 on both axes, whatever the image's proportions.
        across = [cos, (SHEAR * shear - sin) * (height / width), 2 * SHIFT * right]
        along = [sin * (width / height), cos, 2 * SHIFT * down]
        matrices = torch.stack(across + along, 1).view(-1, 2, 3)
        grid = (matrices @ self._pixel_centres(rows)).view(-1, 2, height, width).movedim(1, -1)
        images = rows.reshape(-1, *self.shape)
        moved = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        return moved.reshape(rows.shape)

    def _pixel_centres(self, like: Tensor) -> Tensor:
        """[3, pixels] as (x, y, 1). One product with these is far quicker than `affine_grid`."""
        ys, xs = (
            torch.linspace(1 / side - 1, 1 - 1 / side, side, dtype=like.dtype, device=like.device)
            for side in self.shape[1:]
        )
        y, x = torch.meshgrid(ys, xs, indexing="ij")
        return torch.stack([x, y, torch.ones_like(x)]).flatten(1)


@dataclass(frozen=True)
class _TimeShift:
    shape: tuple[int, ...]
    strength: float

    def __call__(self, rows: Tensor, uniforms: Tensor) -> Tensor:
        channels, length = self.shape
        shifts = ((2 * uniforms - 1) * self.strength * TIME_SHIFT * length).round().long()
        times = (torch.arange(length, device=rows.device) + shifts).clamp(0, length - 1)
        windows = rows.reshape(-1, channels, length)
        return windows.gather(2, times[:, None].expand_as(windows)).reshape(rows.shape)
