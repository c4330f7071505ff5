"""The maths: layers, losses and optimizers over a leading run axis, each with a hand-written backward."""

from chainrule.nn.activations import Activation
from chainrule.nn.augmentation import Augment, MirrorAverage
from chainrule.nn.bounds import Bounds
from chainrule.nn.conv_block import ConvBlock, ConvNetwork
from chainrule.nn.convolution import Conv2d, PooledConv2d, Whiten
from chainrule.nn.dropout import Dropout
from chainrule.nn.elman import Elman
from chainrule.nn.embeddings import InputScale, Numbers, Periodic, ScaledNetwork
from chainrule.nn.layer import Flatten, Grads, Layer, Mode, Saved
from chainrule.nn.linear import HashedLinear, Linear, ThresholdUnits
from chainrule.nn.network import Network, Residual, chain
from chainrule.nn.normalization import BatchNorm, LayerNorm
from chainrule.nn.pooling import AvgPool2d, GlobalAvgPool2d, MaxPool2d
from chainrule.nn.site import Site

__all__ = [
    "Activation",
    "Augment",
    "AvgPool2d",
    "BatchNorm",
    "Bounds",
    "Conv2d",
    "ConvBlock",
    "ConvNetwork",
    "Dropout",
    "Elman",
    "Flatten",
    "GlobalAvgPool2d",
    "Grads",
    "HashedLinear",
    "InputScale",
    "Layer",
    "LayerNorm",
    "Linear",
    "MaxPool2d",
    "MirrorAverage",
    "Mode",
    "Network",
    "Numbers",
    "Periodic",
    "PooledConv2d",
    "Residual",
    "Saved",
    "ScaledNetwork",
    "Site",
    "ThresholdUnits",
    "Whiten",
    "chain",
]
