"""Inputs with the file layout of FedEMNIST and CelebA, generated without a network.

Both are learnable, so a broken training shows in the scores. The scores say nothing about the real
data sets.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image

from fednbo.schema import Array
from fednbo_jobs.executors.hardware import usable_cores

DIGIT_SIDE = 28
TRAIN_ROWS_PER_CLASS = 10
FACE_WIDTH, FACE_HEIGHT = 178, 218
IMAGES_PER_IDENTITY = 22
LANDMARK_POINTS = ("lefteye", "righteye", "nose", "leftmouth", "rightmouth")
BACKBONES = ("resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k", "efficientnet_b0.ra_in1k")
HUB_REVISION = "0" * 40

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command("fedemnist")
def write_fedemnist(
    output_directory: Path,
    writer_count: Annotated[int, typer.Option(min=1)] = 3383,
    test_rows_per_class: Annotated[int, typer.Option(min=1)] = 1,
) -> None:
    """Write TensorFlow Federated's two HDF5 files, from scikit-learn's bundled digits."""
    import h5py
    from sklearn.datasets import load_digits

    digits = load_digits()
    rows_by_class = [np.flatnonzero(digits.target == digit) for digit in range(10)]
    output_directory.mkdir(parents=True, exist_ok=True)
    with (
        h5py.File(output_directory / "fed_emnist_digitsonly_train.h5", "w") as train_file,
        h5py.File(output_directory / "fed_emnist_digitsonly_test.h5", "w") as test_file,
    ):
        for writer_index in range(writer_count):
            generator = np.random.default_rng(writer_index)
            style = generator.normal(0, 0.1, (2, 3))
            for file, count in (train_file, TRAIN_ROWS_PER_CLASS), (test_file, test_rows_per_class):
                rows = np.concatenate([generator.choice(pool, count) for pool in rows_by_class])
                transforms = style + generator.normal(0, 0.08, (len(rows), 2, 3))
                group = file.create_group(f"examples/f{writer_index:04}")
                group["pixels"] = 1 - _warp_digits(digits.images[rows] / 16, transforms)
                group["label"] = digits.target[rows].astype(np.int32)


def _warp_digits(images: Array, perturbations: Array) -> Array:
    """Resample [rows, 8, 8] with a margin, each under an affine map perturbed by [rows, 2, 3]."""
    import torch
    from torch.nn.functional import affine_grid, grid_sample

    transforms = torch.from_numpy(1.4 * np.eye(2, 3) + perturbations).float()
    grid = affine_grid(transforms, [len(images), 1, DIGIT_SIDE, DIGIT_SIDE], align_corners=False)
    warped = grid_sample(torch.from_numpy(images).float()[:, None], grid, align_corners=False)
    return warped[:, 0].clamp(0, 1).numpy()


@app.command("celeba")
def write_celeba(
    output_directory: Path, identity_count: Annotated[int, typer.Option(min=1)] = 1900
) -> None:
    """Write CelebA's aligned JPEGs and its three lists. A "smiling" image is redder."""
    image_directory = output_directory / "img_align_celeba"
    image_directory.mkdir(parents=True, exist_ok=True)
    indices = range(identity_count * IMAGES_PER_IDENTITY)
    names = [f"{index + 1:06}.jpg" for index in indices]
    smiles = [index // identity_count % 2 for index in indices]
    with ProcessPoolExecutor(min(usable_cores(), 6), get_context("spawn")) as pool:
        write = partial(_write_face, image_directory)
        list(pool.map(write, names, indices, smiles, chunksize=256))
    landmarks = np.random.default_rng(0).integers(60, 160, (len(names), 2 * len(LANDMARK_POINTS)))
    coordinates = " ".join(f"{point}_{axis}" for point in LANDMARK_POINTS for axis in "xy")
    lists = {
        "identity_CelebA": ("", [[1 + index % identity_count] for index in indices]),
        "list_attr_celeba": (f"{len(names)}\nSmiling\n", [[2 * smile - 1] for smile in smiles]),
        "list_landmarks_align_celeba": (f"{len(names)}\n{coordinates}\n", landmarks.tolist()),
    }
    for stem, (header, rows) in lists.items():
        lines = (" ".join(map(str, [name, *row])) for name, row in zip(names, rows, strict=True))
        (output_directory / f"{stem}.txt").write_text(header + "\n".join(lines) + "\n")


def _write_face(directory: Path, name: str, seed: int, smile: int) -> None:
    _generate_face(seed, smile).save(directory / name)


def _generate_face(seed: int, smile: int) -> Image.Image:
    """Smooth noise, whose JPEG is about as large as one of CelebA's (6 kB)."""
    pixels = np.random.default_rng(seed).integers(0, 216, (14, 11, 3), np.uint8)
    pixels[..., 0] += np.uint8(40 * smile)
    return Image.fromarray(pixels).resize((FACE_WIDTH, FACE_HEIGHT))


@app.command("backbones")
def write_backbones(hf_home: Path) -> None:
    """Write random weights for the CelebA study's backbones, as a Hugging Face cache."""
    import timm
    import torch
    from safetensors.torch import save_file

    from fednbo.backbones import resize_images

    torch.manual_seed(0)
    faces = resize_images((_generate_face(seed, seed % 2) for seed in range(16)), 96)
    pixels = (torch.from_numpy(faces) / 255 - 0.45) / 0.225
    for name in BACKBONES:
        model = timm.create_model(name)
        # With BatchNorm's initial statistics, the activations of random weights vanish.
        torch.optim.swa_utils.update_bn([pixels], model)
        repository = hf_home / "hub" / f"models--timm--{name}"
        snapshot = repository / "snapshots" / HUB_REVISION
        for directory in snapshot, repository / "refs":
            directory.mkdir(parents=True, exist_ok=True)
        save_file(model.state_dict(), snapshot / "model.safetensors")
        (repository / "refs" / "main").write_text(HUB_REVISION)


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    app()
