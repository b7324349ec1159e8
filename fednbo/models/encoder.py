"""The expensive frozen part of an architecture, which a study computes once for each row."""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from fednbo.schema import Array, Kind, Modality
from fednbo.settings import Settings

BATCH_ROWS = 32
CPU = torch.device("cpu")


class Encoder(Settings):
    """A fixed function of one row. Its fields must be all that decides the result.

    Architectures whose encoders are equal share one cache.
    """

    reads: ClassVar[Kind]  # modalities of other kinds are left to the architecture
    version: ClassVar[int] = 1
    gpu_batch_rows: ClassVar[int] = BATCH_ROWS
    # Its results go unchanged into the model, so a study that trains in bfloat16 caches that type.
    allows_bfloat16: ClassVar[bool] = False

    def fetch(self) -> None:
        """Get its weights, or refuse their name. Called before any job is submitted."""

    def get_batch_rows(self, device: torch.device) -> int:
        """The most rows that one call of `encode` receives on `device`."""
        return BATCH_ROWS if device.type == "cpu" else self.gpu_batch_rows

    def preprocess(self, values: Array) -> Array:
        """Host work, such as decoding, that a study does ahead of `encode` on several threads.

        Returns:
            Rows for which `encode` gives the same result as for `values`.
        """
        return values

    @abstractmethod
    def encode(self, values: Array, modality: Modality, device: torch.device) -> Tensor:
        """[rows, ...] for at most `get_batch_rows(device)` rows."""

    def __call__(
        self,
        values: Array,
        modality: Modality,
        device: torch.device = CPU,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """In `dtype` on the CPU, for one row or more."""
        size = self.get_batch_rows(device)
        with torch.no_grad():
            batches = (values[start : start + size] for start in range(0, len(values), size))
            parts = [self.encode(rows, modality, device).to(dtype).cpu() for rows in batches]
        return parts[0] if len(parts) == 1 else torch.cat(parts)
