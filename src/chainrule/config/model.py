"""The `model` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from chainrule.config.keys import Count, Fraction, Natural, PerRun, Positive, Section

ActivationName = Literal["relu", "sigmoid", "tanh", "softplus", "piecewise_linear", "linear", "step", "sign"]
InitName = Literal["auto", "he", "xavier", "normal", "uniform", "zeros"]


class CommonModel(Section):
    init: InitName = "auto"
    init_scale: Positive = 1.0
    input_dropout: PerRun[Fraction] = 0.0
    output_activation: ActivationName = "linear"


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
    hidden: list[Count] = [64]
    activation: ActivationName = "relu"
    dropout: PerRun[Fraction] = 0.0  # after each dense hidden layer


class FeedForward(Layered):
    batch_norm: bool = False
    tying: Annotated[float, Field(gt=0, le=1)] | None = None


class Mlp(FeedForward):
    name: Literal["mlp"]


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


class Recurrent(Layered):
    name: Literal["elman"]
    hidden: Annotated[list[Count], Field(min_length=1)] = [64]  # the recurrent layer, then any dense ones


class Custom(CommonModel):
    name: Literal["custom"]
    dropout: PerRun[Fraction] = 0.0  # of each Dropout in the list
    layers: list[dict[str, Any]]  # each has `_target_`, a Layer class, and that class's options


ModelConfig = Annotated[Mlp | Cnn | Recurrent | SingleLayer | Threshold | Custom, Field(discriminator="name")]
