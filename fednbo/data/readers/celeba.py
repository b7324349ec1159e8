"""CelebA's aligned faces by identity (Liu, Luo, Wang and Tang), kept as JPEG bytes."""

import io
import struct
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image
from pydantic import Field, field_validator

from fednbo import progress
from fednbo.data import archives
from fednbo.data.archives import Entry
from fednbo.data.readers.base import Reader
from fednbo.data.readers.celeba_lists import read_list
from fednbo.data.store import Client, Dataset
from fednbo.errors import InputError
from fednbo.schema import Modality, Raw, Schema

IDENTITIES, ATTRIBUTES, LANDMARKS = (
    "identity_CelebA",
    "list_attr_celeba",
    "list_landmarks_align_celeba",
)
LISTS = tuple(
    stem + end for stem in (IDENTITIES, ATTRIBUTES, LANDMARKS) for end in (".txt", ".csv")
)
IMAGES = "[0-9]*.jpg"
POINTS = ("lefteye", "righteye", "nose", "leftmouth", "rightmouth")
COORDINATES = tuple(f"{point}_{axis}" for point in POINTS for axis in "xy")
WIDTH, HEIGHT = 178, 218
START_OF_JPEG, END_OF_JPEG = b"\xff\xd8", b"\xff\xd9"
BASELINE_FRAME, START_OF_SCAN = 0xFFC0, 0xFFDA  # JPEG markers

Annotations = dict[str, dict[str, list[int]]]  # list → image → values


class CelebA(Reader):
    known_classes = ("no", "yes")
    source = (
        f"a folder with img_align_celeba.zip or its images, {IDENTITIES}.txt, {ATTRIBUTES}.txt "
        f"and {LANDMARKS}.txt, from https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html"
    )

    attributes: tuple[str, ...] = Field(default=("Smiling",), min_length=1)  # one head for each

    @field_validator("attributes")
    @classmethod
    def _distinct(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if len({name.casefold() for name in names}) < len(names):
            raise ValueError("an attribute appears twice.")
        return names

    def files(self, path: Path) -> list[Path]:
        return archives.files(path, *LISTS, IMAGES)

    def read(self, path: Path) -> Dataset:
        lists = self._annotations(path)
        modalities = {"image": Modality(kind="image", shape=(3, HEIGHT, WIDTH), storage="bytes")}
        if LANDMARKS in lists:
            about = f"pixels: {', '.join(COORDINATES)}"
            modalities["landmarks"] = Modality(
                kind="table", shape=(len(COORDINATES),), standardise=True, description=about
            )
        schema = Schema(modalities=modalities, classes=self.known_classes, heads=self.attributes)
        if LANDMARKS in lists:
            return Dataset(schema, _clients(path, lists))
        note = f"There are no landmarks, since {LANDMARKS}.txt is absent."
        return Dataset(schema, _clients(path, lists), notes=[note], absent=("landmarks",))

    def _annotations(self, path: Path) -> Annotations:
        columns = {IDENTITIES: ("identity",), ATTRIBUTES: self.attributes, LANDMARKS: COORDINATES}
        lists: Annotations = {}
        for entry in archives.walk(path, *LISTS):
            if (stem := entry.path.stem) not in lists:
                lists[stem] = read_list(entry, columns[stem], header=stem != IDENTITIES)
            if len(lists) == len(columns):
                break
        for stem in (IDENTITIES, ATTRIBUTES):
            if stem not in lists:
                raise InputError(f"{path} has no {stem}.txt. Give --data {self.source}.")
        for stem, listed in lists.items():
            if lacking := next((i for own in lists.values() for i in own if i not in listed), None):
                raise InputError(f"{path}: {stem} does not list {lacking}. Download it again.")
        for image, signs in lists[ATTRIBUTES].items():
            if not set(signs) <= {-1, 1}:
                raise InputError(f"{path}: {ATTRIBUTES} gives {image} {signs}. Write 1 or -1.")
        return lists


def _clients(path: Path, lists: Annotations) -> Iterator[Client]:
    """Images arrive by name but are stored by identity, so they wait in a temporary file."""
    owned: dict[int, list[str]] = {}
    for image, [identity] in sorted(lists[IDENTITIES].items()):
        owned.setdefault(identity, []).append(image)
    with tempfile.TemporaryFile() as spool:
        spans = _spool(path, lists[IDENTITIES], spool)

        def content(image: str) -> bytes:
            start, length = spans[image]
            spool.seek(start)
            return spool.read(length)

        for done, (identity, images) in enumerate(sorted(owned.items()), 1):
            inputs: Raw = {"image": np.array([content(image) for image in images], object)}
            if LANDMARKS in lists:
                inputs["landmarks"] = np.array([lists[LANDMARKS][i] for i in images], np.float32)
            labels = np.array([lists[ATTRIBUTES][image] for image in images]) > 0
            yield Client(str(identity), inputs, labels)
            progress.report(1 + done / len(owned), 2)


def _spool(path: Path, wanted: Collection[str], spool: IO[bytes]) -> dict[str, tuple[int, int]]:
    spans: dict[str, tuple[int, int]] = {}
    for entry in archives.walk(path, IMAGES):
        if entry.name in wanted and entry.name not in spans:
            spans[entry.name] = spool.tell(), spool.write(_checked(entry))
            progress.report(len(spans) / len(wanted), 2)
        if len(spans) == len(wanted):
            return spans
    lacking = [image for image in wanted if image not in spans]
    raise InputError(
        f"{path} lacks {len(lacking):,} of the {len(wanted):,} listed images, such as "
        f"{lacking[0]}. Put img_align_celeba.zip there."
    )


def _checked(entry: Entry) -> bytes:
    content = entry.read()
    if content.endswith(END_OF_JPEG) and _read_baseline_size(content) == (WIDTH, HEIGHT):
        return content
    try:
        image = Image.open(io.BytesIO(content), formats=("JPEG",))
        if not content.endswith(END_OF_JPEG):  # decoding them all would take minutes
            image.load()
    except (OSError, Image.DecompressionBombError):
        raise entry.unreadable("a JPEG image", "it does not decode") from None
    if image.size != (WIDTH, HEIGHT):
        raise InputError(
            f"{entry} is {image.width}×{image.height}, not {WIDTH}×{HEIGHT}. Use the aligned "
            "images of img_align_celeba.zip, and move the others out of the folder."
        )
    return content


def _read_baseline_size(content: bytes) -> tuple[int, int] | None:
    """Width and height of a baseline JPEG with a well-formed header, far faster than Pillow."""
    offset, size = len(START_OF_JPEG), None
    with suppress(struct.error):
        while content.startswith(START_OF_JPEG):
            marker, length = struct.unpack_from(">HH", content, offset)
            if marker == START_OF_SCAN:
                return size
            if marker < BASELINE_FRAME:
                break
            if marker == BASELINE_FRAME:
                bits, height, width = struct.unpack_from(">BHH", content, offset + 4)
                size = (width, height) if bits == 8 else None
            offset += 2 + length
    return None
