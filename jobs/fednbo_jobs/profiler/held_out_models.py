"""Models that the engine is not tuned to. They show whether its speed generalises."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fednbo_jobs.profiler.models import CLASS_COUNT

TEXT_LENGTH, TEXT_VOCABULARY_SIZE, PADDING_ID = 20, 500, 0
NUMERIC_COLUMN_COUNT, CATEGORY_COUNTS = 13, (4, 12, 50, 120)


class LstmTextClassifier(nn.Module):
    """A bidirectional LSTM on padded token IDs, averaged over the tokens that are not padding."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(TEXT_VOCABULARY_SIZE, 24, padding_idx=PADDING_ID)
        self.lstm = nn.LSTM(24, 32, batch_first=True, bidirectional=True)
        self.dropout, self.head = nn.Dropout(0.2), nn.Linear(64, CLASS_COUNT)

    def forward(self, tokens: Tensor) -> Tensor:
        outputs, _ = self.lstm(self.embedding(tokens))
        mask = (tokens != PADDING_ID).unsqueeze(-1)
        logits: Tensor = self.head(self.dropout((outputs * mask).sum(1) / mask.sum(1)))
        return logits


def sample_padded_tokens(row_count: int) -> Tensor:
    """Sample token IDs `[row_count, TEXT_LENGTH]` of sequences with random lengths."""
    tokens = torch.randint(1, TEXT_VOCABULARY_SIZE, (row_count, TEXT_LENGTH))
    lengths = torch.randint(5, TEXT_LENGTH + 1, (row_count, 1))
    return tokens.masked_fill(torch.arange(TEXT_LENGTH) >= lengths, PADDING_ID)


class ResidualBlock(nn.Module):
    """ResNet's basic block. A stride of 2 doubles the channels."""

    def __init__(self, channel_count: int, stride: int) -> None:
        super().__init__()
        output_count = channel_count * stride
        self.branch = nn.Sequential(
            nn.Conv2d(channel_count, output_count, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(output_count),
            nn.ReLU(inplace=True),
            nn.Conv2d(output_count, output_count, 3, padding=1, bias=False),
            nn.BatchNorm2d(output_count),
        )
        self.shortcut = (
            nn.Conv2d(channel_count, output_count, 1, stride) if stride > 1 else nn.Identity()
        )

    def forward(self, maps: Tensor) -> Tensor:
        return F.relu(self.branch(maps) + self.shortcut(maps))


def build_residual_cnn() -> nn.Module:
    """Build a two-block ResNet for `[rows, 3, 16, 16]`, whose BatchNorm layers train."""
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        ResidualBlock(16, stride=1),
        ResidualBlock(16, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, CLASS_COUNT),
    )


class MixerBlock(nn.Module):
    """An MLP across patches, then one across channels, on `[rows, patches, channels]`."""

    def __init__(self, patch_count: int, channel_count: int) -> None:
        super().__init__()
        self.patch_norm = nn.LayerNorm(channel_count)
        self.channel_norm = nn.LayerNorm(channel_count)
        self.patch_mlp, self.channel_mlp = (
            nn.Sequential(nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size))
            for size in (patch_count, channel_count)
        )

    def forward(self, patches: Tensor) -> Tensor:
        patches = patches + self.patch_mlp(self.patch_norm(patches).transpose(1, 2)).transpose(1, 2)
        mixed: Tensor = patches + self.channel_mlp(self.channel_norm(patches))
        return mixed


class MlpMixer(nn.Module):
    """Two Mixer blocks on the 16 patches of `[rows, 1, 28, 28]`."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(1, 32, 7, stride=7)
        self.blocks = nn.Sequential(MixerBlock(16, 32), MixerBlock(16, 32), nn.LayerNorm(32))
        self.head = nn.Linear(32, CLASS_COUNT)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.stem(images).flatten(2).transpose(1, 2)
        logits: Tensor = self.head(self.blocks(patches).mean(1))
        return logits


class TabularClassifier(nn.Module):
    """An MLP on numeric columns and an embedding of each categorical column."""

    def __init__(self) -> None:
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(count, 8) for count in CATEGORY_COUNTS)
        self.mlp = nn.Sequential(
            nn.Linear(NUMERIC_COLUMN_COUNT + 8 * len(CATEGORY_COUNTS), 64),
            nn.LayerNorm(64),
            nn.SiLU(),
            nn.Dropout(0.1),
            nn.Linear(64, 32),
            nn.SiLU(),
            nn.Linear(32, CLASS_COUNT),
        )

    def forward(self, columns: dict[str, Tensor]) -> Tensor:
        embedded = [
            embedding(columns["categorical"][:, index])
            for index, embedding in enumerate(self.embeddings)
        ]
        logits: Tensor = self.mlp(torch.cat([columns["numeric"], *embedded], dim=1))
        return logits


def sample_table_rows(row_count: int) -> dict[str, Tensor]:
    """Sample `row_count` inputs of `TabularClassifier`."""
    categories = [torch.randint(count, (row_count,)) for count in CATEGORY_COUNTS]
    return {
        "numeric": torch.randn(row_count, NUMERIC_COLUMN_COUNT),
        "categorical": torch.stack(categories, 1),
    }


class DilatedConvolutionNetwork(nn.Module):
    """Causal residual convolutions with dilations 1, 2 and 4, on `[rows, 6, 64]`."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv1d(6, 16, 1)
        self.layers = nn.ModuleList(nn.Conv1d(16, 16, 3, dilation=2**depth) for depth in range(3))
        self.head = nn.Linear(16, CLASS_COUNT)

    def forward(self, signals: Tensor) -> Tensor:
        hidden = self.stem(signals)
        for depth, layer in enumerate(self.layers):
            hidden = hidden + F.leaky_relu(layer(F.pad(hidden, (2 * 2**depth, 0))))
        logits: Tensor = self.head(hidden.amax(2))
        return logits
