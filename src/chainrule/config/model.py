"""The `model` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from chainrule.config.keys import Count, Fraction, Natural, PerRun, Positive, Section, Shorthand

ActivationName = Literal[
    "relu", "gelu", "silu", "sigmoid", "tanh", "softplus", "piecewise_linear", "linear", "step", "sign"
]
InitName = Literal["auto", "he", "xavier", "normal", "uniform", "zeros"]


class CommonModel(Section):
    init: PerRun[InitName] = "auto"
    init_scale: PerRun[Positive] = 1.0
    input_dropout: PerRun[Fraction] = 0.0
    output_activation: ActivationName = "linear"

    def unpadded(self) -> object:
        """What a stack cannot pad or mix for this model, although its keys may differ for others."""
        return None


class SingleLayer(CommonModel):
    name: Literal["linear", "perceptron"]


class Threshold(CommonModel):
    name: Literal["threshold"]
    weights: Annotated[list[list[list[float]]], Field(min_length=1)]  # layer, unit, input
    thresholds: list[list[float]]  # layer, unit

    @model_validator(mode="after")
    def _one_threshold_per_unit(self) -> Self:
        if [len(layer) for layer in self.weights] != [len(layer) for layer in self.thresholds]:
            raise ValueError("model.thresholds needs one number for each unit in model.weights")
        return self


class Layered(CommonModel):
    hidden: PerRun[list[Count]] = [64]
    # `depth` layers of `width` units, in place of `hidden`. The one that is left out is taken from there.
    width: PerRun[Shorthand[Count | None]] = None
    depth: PerRun[Shorthand[Annotated[int, Field(ge=0, le=1000)] | None]] = None
    activation: PerRun[ActivationName] = "relu"
    dropout: PerRun[Fraction] = 0.0  # after each dense hidden layer

    @model_validator(mode="before")
    @classmethod
    def _spell_out_hidden(cls, values: Any) -> Any:
        width, depth = values.get("width"), values.get("depth")
        hidden = values.get("hidden", cls.model_fields["hidden"].default)
        if (width, depth) == (None, None) or not isinstance(hidden, list):
            return values
        width, depth = (width or [*hidden, None][0]), (len(hidden) if depth is None else depth)
        if width is None and depth:
            raise ValueError("model.depth needs a model.width, since model.hidden is empty")
        # A value of another type is left for its own field to refuse.
        is_sound = type(width) is type(depth) is int and width > 0 and depth <= 1000
        return {**values, "hidden": [width] * depth} if is_sound else values

    def unpadded(self) -> object:
        return self.hidden, self.activation


class FeedForward(Layered):
    batch_norm: bool = False
    tying: Annotated[float, Field(gt=0, le=1)] | None = None


class Mlp(FeedForward):
    name: Literal["mlp"]
    layer_norm: bool = False
    residual: bool = False  # a skip connection around each hidden layer but the first
    # How it takes a table's numbers:
    scaling: Literal["none", "robust", "quantile"] = "none"
    embedding: Literal["none", "periodic", "piecewise"] = "none"
    embedding_size: Count = 8  # waves or pieces for each number
    max_embedded: Count | None = None  # features that all numbers add together, so that wide tables get fewer
    frequency_scale: PerRun[Positive] = 1.0  # the deviation of the waves' first frequencies
    learn_scale: bool = False  # a factor for each input, which periodic always has
    bounded: bool = False  # holds predicted amounts near the training rows' range

    @model_validator(mode="after")
    def _layers_fit(self) -> Self:
        if self.layer_norm and self.batch_norm:
            raise ValueError("model.layer_norm and model.batch_norm stand in the same place. Choose one")
        if self.residual and len(set(self.hidden)) > 1:
            raise ValueError(
                f"model.residual adds a layer's input to its output, and model.hidden={self.hidden} "
                "differ in width. Use model.width and model.depth"
            )
        return self

    def unpadded(self) -> object:
        return super().unpadded() if self.tying else bool(self.hidden)


class Cnn(FeedForward):
    name: Literal["cnn", "lenet5"]
    channels: Annotated[list[Count], Field(min_length=1)] = [32, 64]
    # Each of these is one value for all convolutions, or a list with one for each.
    kernels: Count | list[Count] = 3
    strides: Count | list[Count] = 1
    padding: Literal["same"] | Natural | list[Natural] = "same"
    pool: Count | list[Count] = 2  # 1 is no pooling
    pooling: Literal["max", "avg"] = "max"

    @model_validator(mode="after")
    def _one_value_per_convolution(self) -> Self:
        for key in ("kernels", "strides", "padding", "pool"):
            value = getattr(self, key)
            if isinstance(value, list) and len(value) != len(self.channels):
                raise ValueError(
                    f"model.{key}={value} needs one value for each of model.channels={self.channels}, "
                    "or a single number"
                )
        return self

    def unpadded(self) -> object:
        return super().unpadded() if self.tying else (bool(self.hidden), self.activation)


class Resnet(CommonModel):
    name: Literal["resnet"]
    channels: Annotated[list[Count], Field(min_length=1)] = [64, 128, 256]  # of each stage
    blocks: Annotated[int, Field(ge=0, le=100)] = 1  # residual blocks in each stage
    whiten: bool = True
    activation: ActivationName = "silu"
    dropout: PerRun[Fraction] = 0.0  # before the last layer


class Recurrent(Layered):
    name: Literal["elman"]
    # The recurrent layer, then any dense ones.
    hidden: PerRun[Annotated[list[Count], Field(min_length=1)]] = [64]


class Custom(CommonModel):
    name: Literal["custom"]
    dropout: PerRun[Fraction] = 0.0  # of each Dropout in the list
    layers: list[dict[str, Any]]  # each has `_target_`, a Layer class, and that class's options


class OwnModule(CommonModel):
    name: Literal["module"]
    net: dict[str, Any]  # `_target_`, a torch.nn.Module, and its constructor's arguments


ModelConfig = Annotated[
    OwnModule | Mlp | Cnn | Resnet | Recurrent | SingleLayer | Threshold | Custom, Field(discriminator="name")
]
