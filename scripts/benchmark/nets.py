"""Ordinary modules, for the workloads that sweep one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(dropout)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


class ResidualMlp(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, width: int = 64, dropout: float = 0.2) -> None:
        stem = nn.Flatten(), nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU()
        super().__init__(*stem, Block(width, dropout), Block(width, dropout), nn.Linear(width, outputs))


class ConvNet(nn.Module):
    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 8, 3), nn.Linear(8 * 3 * 3, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv(x)), 2).flatten(1)
        return self.head(F.dropout(x, 0.2, self.training))


class Encoder(nn.Module):
    def __init__(self, outputs: int, width: int = 16) -> None:
        super().__init__()
        self.embed, self.places = nn.Linear(8, width), nn.Parameter(torch.randn(8, width))
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 1), nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(self.embed(x[:, 0]) + self.places).mean(1))


class Lstm(nn.Module):
    def __init__(self, outputs: int, width: int = 32) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, width, batch_first=True), nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x[:, 0])[0][:, -1])


class Embedded(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int = 4) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(17, width), nn.Linear(inputs * width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.table((x * 16).round().long()).flatten(1))
