"""The models of the default workloads."""

import torch
from torch import Tensor, nn

from fednbo.extras import require
from fednbo.models.pretrained import LateBlocks, Pretrained, cut

CLASS_COUNT = 10
SEQUENCE_LENGTH = 12
VOCABULARY_SIZE = 200


def build_mlp(input_size: int, hidden_size: int, dropout: float = 0.0) -> nn.Module:
    """Build an MLP with one hidden layer, and with a `Dropout` only if `dropout` is positive."""
    return nn.Sequential(
        nn.Linear(input_size, hidden_size),
        nn.ReLU(),
        *([nn.Dropout(dropout)] if dropout else []),
        nn.Linear(hidden_size, CLASS_COUNT),
    )


def build_cnn() -> nn.Module:
    """Build a CNN for inputs `[rows, 1, 28, 28]`."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 64),
        nn.ReLU(),
        nn.Linear(64, CLASS_COUNT),
    )


def build_late_blocks(architecture: Pretrained) -> nn.Module:
    """Build a CelebA student with random weights, frozen BatchNorm and two classes.

    Raises:
        InputError: timm is not installed.
    """
    backbone = require("timm", "vision").create_model(architecture.backbone, num_classes=0)
    blocks = cut(backbone, architecture.train_from)[1]
    for module in blocks.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.requires_grad_(False)
    return LateBlocks(blocks, nn.Linear(backbone.num_features, 2)).train()


class TwoTowers(nn.Module):
    """A linear layer for each half of the inputs `[rows, 64]`, and a head on both."""

    def __init__(self) -> None:
        super().__init__()
        self.left, self.right = nn.Linear(32, 32), nn.Linear(32, 32)
        self.head = nn.Linear(64, CLASS_COUNT)

    def forward(self, inputs: Tensor) -> Tensor:
        towers = [self.left(inputs[:, :32]), self.right(inputs[:, 32:])]
        logits: Tensor = self.head(torch.cat(towers, 1).relu())
        return logits


class MeanEmbedding(nn.Module):
    """A head on the mean embedding of token IDs `[rows, SEQUENCE_LENGTH]`."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY_SIZE, 16), nn.Linear(16, CLASS_COUNT)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.embedding(tokens).mean(1))
        return logits


class TransformerClassifier(nn.Module):
    """One encoder layer with dropout and learned positions, on `[rows, SEQUENCE_LENGTH, 6]`."""

    def __init__(self) -> None:
        super().__init__()
        self.projection = nn.Linear(6, 16)
        self.positions = nn.Parameter(torch.zeros(SEQUENCE_LENGTH, 16))
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)
        self.head = nn.Linear(16, CLASS_COUNT)

    def forward(self, sequences: Tensor) -> Tensor:
        encoded = self.encoder(self.projection(sequences) + self.positions)
        logits: Tensor = self.head(encoded.mean(1))
        return logits


class GruClassifier(nn.Module):
    """A head on a GRU's last output, on `[rows, SEQUENCE_LENGTH, 6]`."""

    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(6, 16, batch_first=True), nn.Linear(16, CLASS_COUNT)

    def forward(self, sequences: Tensor) -> Tensor:
        outputs, _ = self.gru(sequences)
        logits: Tensor = self.head(outputs[:, -1])
        return logits
