"""The `data` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from chainrule.config.keys import (
    Count,
    Fraction,
    Location,
    Natural,
    NonNegative,
    PerRun,
    Repeat,
    SameData,
    Section,
    Seed,
    Text,
    Verbatim,
)

# One name needs no brackets: `data.ignore=id`.
Texts = Annotated[list[Text], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
Gate = Literal["and", "or", "not", "xor"]  # `not` is of the first bit


class CommonData(Section):
    task: Literal["auto", "classification", "multilabel", "regression"] = "auto"
    batch_size: SameData[Count] = 32
    train_size: SameData[Count | None] = None  # use only this many training rows
    val_fraction: Fraction = 0.15
    test_fraction: Fraction = 0.15
    split: Literal["random", "ordered"] = "random"
    split_seed: PerRun[Repeat[Seed]] = 0
    folds: Annotated[int, Field(ge=2)] | None = None
    fold: PerRun[Repeat[Natural]] = 0
    standardize: SameData[bool] = False
    keep_outliers: bool = False  # take values far from the training rows' as they are
    log_target: SameData[bool] = False  # train on the logarithm of amounts

    @model_validator(mode="after")
    def _fold_exists(self) -> Self:
        if self.fold >= (self.folds or 1):
            raise ValueError(f"data.fold={self.fold} needs data.folds above it, since folds count from 0")
        return self


class Digits(CommonData):
    name: Literal["digits"]


class NamedData(CommonData):
    name: Literal["mnist", "fashion_mnist", "cifar10"]
    root: Location = None  # the folder of the release's files; null downloads them


class Gates(CommonData):
    name: Literal["gates"]
    gates: Annotated[list[Gate], Field(min_length=1)] = ["and", "or", "not", "xor"]


class FivePoints(CommonData):
    name: Literal["five_points"]


class Drawn(CommonData):
    rows: Count = 2000
    draw_seed: Seed = 0


class Noisy(Drawn):
    name: Literal["bumps", "moons", "roads"]
    noise: NonNegative = 0.0  # a standard deviation: of a height, a coordinate or a pixel


class Regions(Drawn):
    name: Literal["regions"]
    shape: Literal["half_plane", "convex", "union"] = "convex"


class TemporalXor(Drawn):
    name: Literal["temporal_xor"]
    window: Annotated[int, Field(ge=1, le=1000)] = 6  # bits that are seen before each guess


class OwnData(CommonData):
    name: str
    path: Location = None
    val_path: Location = None
    test_path: Location = None


class Arrays(OwnData):
    name: Literal["arrays"]


class Images(OwnData):
    name: Literal["images"]
    # A side or [height, width]. auto keeps a common size of up to 64, else takes 32.
    image_size: SameData[
        Count | Annotated[list[Count], Field(min_length=2, max_length=2)] | Literal["auto"]
    ] = "auto"
    channels: SameData[Literal["auto", 1, 3]] = "auto"  # auto is 1 if every image is grey
    # A pretrained network that turns each image into features: its folder, or its name on the hub.
    encoder: SameData[Verbatim[Text | None]] = None


class TorchData(CommonData):
    name: Literal["dataset"]
    source: dict[str, Any]  # `_target_`, a torch Dataset's class, and that class's options


class TableFormat(Section):
    """How a table is written down. None and `auto` leave a choice to what the file shows."""

    encoding: Text = "utf-8"  # at this value, Windows-1252 and UTF-16 are recognised too
    separator: Literal["tab", "space"] | Annotated[str, Field(min_length=1, max_length=1)] | None = None
    header_row: Natural | None = None  # from 1; 0 if there is none, and the columns are called 1, 2, 3
    sheet: Verbatim[Text | None] = None
    decimal: Literal["auto", "point", "comma"] = "auto"
    date_order: Literal["auto", "day_first", "month_first"] = "auto"
    missing: Verbatim[Texts] = []  # cells that mean no value, besides blank, NA, n/a, NaN, null and ?
    not_missing: Verbatim[Texts] = []  # those of the usual ones that are values here


class Table(OwnData, TableFormat):
    name: Literal["table"]
    # Columns, by name or pattern.
    target: Verbatim[Text | list[Text] | None] = None
    ignore: SameData[Verbatim[Texts]] = []
    categorical: SameData[Verbatim[Texts]] = []
    numeric: SameData[Verbatim[Texts]] = []
    max_categories: SameData[Count] = 100  # of one column
    target_encoding: SameData[bool] = False  # a column with more also gives each category's mean target
    weight: Verbatim[Text | None] = None  # weighs each row in the loss and the metrics
    group: Verbatim[Text | None] = None  # rows that share its value stay together in every split
    time: Verbatim[Text | None] = None  # orders the rows, and the latest are held out


Generated = Gates | FivePoints | Noisy | Regions | TemporalXor
DataConfig = Annotated[
    Digits | NamedData | Generated | Arrays | Images | Table | TorchData, Field(discriminator="name")
]
