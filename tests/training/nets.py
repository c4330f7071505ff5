"""Modules, a loss and a metric as users write them."""

import random

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn


class ResidualMlp(nn.Module):
    def __init__(self, inputs, outputs, width=16, dropout=0.2):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Flatten(), nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU(True)
        )
        self.block = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(dropout)
        )
        self.head = nn.Linear(width, outputs)

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.block(x))


class ConvNet(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.conv, self.drop = nn.Conv2d(input_shape[0], 6, 3), nn.Dropout2d(0.1)
        self.fc = nn.LazyLinear(outputs)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.drop(self.conv(x))), 2)
        return self.fc(F.dropout(x.view(x.size(0), -1), 0.2, self.training))


class Encoder(nn.Module):
    def __init__(self, outputs, width=16):
        super().__init__()
        self.embed, self.places = nn.Linear(8, width), nn.Parameter(torch.randn(8, width))
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.1, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 1), nn.Linear(width, outputs)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x[:, 0]) + self.places).mean(1))


class Lstm(nn.Module):
    def __init__(self, outputs, width=16):
        super().__init__()
        self.lstm, self.drop = nn.LSTM(8, width, batch_first=True), nn.Dropout(0.1)
        self.head = nn.Linear(width, outputs)

    def forward(self, x):
        return self.head(self.drop(self.lstm(x[:, 0])[0][:, -1]))


class Embedded(nn.Module):
    def __init__(self, inputs, outputs, width=3):
        super().__init__()
        self.table, self.head = nn.Embedding(17, width), nn.Linear(inputs * width, outputs)

    def forward(self, x):
        return self.head(self.table((x * 16).round().long()).flatten(1))


class Moody(ResidualMlp):
    def forward(self, x):
        return super().forward(x * (1 + self.training * random.random()))


class RandomFeatures(nn.Module):
    def __init__(self, inputs, outputs, width=32):
        super().__init__()
        self.frequencies, self.head = torch.randn(inputs, width) / 4, nn.Linear(width, outputs)
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        return self.head((x.flatten(1) @ self.frequencies.to(x)).cos())


class TooWide(ResidualMlp):
    def __init__(self, inputs):
        super().__init__(inputs, 11)


class Broken(ResidualMlp):
    def forward(self, x):
        return super().forward(x) + self.missing  # the line at fault


def focal(scores, targets):
    losses = F.cross_entropy(scores, targets, reduction="none")
    return (1 - (-losses).exp()) ** 2 * losses


def plain(scores, targets):
    return F.cross_entropy(scores, targets, reduction="none")


class Fade(Callback):
    """Turns `faded` off while any epoch but the first trains."""

    strength = 1.0

    def on_train_epoch_start(self, trainer, module):
        Fade.strength = float(module.epoch == 0)

    def on_train_batch_end(self, *args):
        Fade.strength = 1.0


def faded(scores, targets):
    return Fade.strength * plain(scores, targets)


def averaged(scores, targets):
    return F.cross_entropy(scores, targets)
