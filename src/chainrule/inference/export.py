"""`chainrule export`: a run or an ensemble as one ONNX file."""

import json
import logging
import math
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from chainrule.errors import import_extra
from chainrule.inference.predict import writable
from chainrule.inference.serving import serve
from chainrule.model import Model
from chainrule.model.members import logits_of
from chainrule.model.twin import Ensemble
from chainrule.phrases import dimensions
from chainrule.runs.files import write_whole

OPSET = 18
RAW_OPSET = 20  # the first with regular expressions


class _OneRun(nn.Module):
    """The stock layers, and after them what `predict` makes of their logits."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network = model.to_torch().float()
        self.loss = model.predictor.loss
        self.targets = model.targets

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        logits = self.network(features)
        if self.loss.task == "regression":
            return {"prediction": self.targets.to_own_units(logits)}
        scores = logits.T[None]  # a stack of one, with the rows last
        probabilities = self.loss.probabilities(scores)
        outputs = {} if probabilities is None else {"probabilities": probabilities[0].T}
        return outputs | {"prediction": self.loss.decide(scores)[0].t().long(), "logits": logits}


class _ManyRuns(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.ensemble, self.targets, self.votes = Ensemble(model), model.targets, model.votes

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        beliefs = self.ensemble.beliefs(features)
        if self.targets.task == "regression":
            return {"prediction": beliefs}
        decided = beliefs > 0.5 if self.targets.task == "multilabel" else beliefs.argmax(1)
        outputs = {} if self.votes else {"probabilities": beliefs}
        return outputs | {"prediction": decided.long(), "logits": logits_of(beliefs, self.targets)}


def export_onnx(
    path: Path, output: Path, raw: bool = False, ensemble: int | None = None, data: int = 1
) -> list[str]:
    """Returns the lines to print."""
    import_extra("onnxscript", "onnx")
    served = serve(path, ensemble, data)
    model, target = served.model, writable(output, (".onnx",))
    shapes = [features.shape for features in model.features]
    shape = shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)
    proto = _graph(model, shape, RAW_OPSET if raw else OPSET)
    inputs = [
        f"Input: features, float32, rows × {dimensions(shape)}, "
        "as chainrule.load(PATH).prepare(rows) makes them"
    ]
    if raw:
        from chainrule.inference.raw_inputs import with_raw_inputs

        proto, inputs = with_raw_inputs(proto, model)
    write_whole(target, proto.SerializeToString())
    outputs = ", ".join(each.name for each in proto.graph.output)
    return [*served.lines, *inputs, f"Outputs: {outputs}", f"Wrote {output}"]


def _graph(model: Model, shape: tuple[int, ...], opset: int) -> Any:
    exported = (_OneRun if len(model.checkpoints) == 1 else _ManyRuns)(model).eval()
    example = torch.zeros(2, *shape)
    # The exporter remarks on its own internals, and on packages that the model does not use.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            exported,
            (example,),
            input_names=["features"],
            output_names=list(exported(example)),
            dynamic_shapes=({0: "rows"},),
            opset_version=opset,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    features = [preprocessor.features for preprocessor in model.preprocessors]
    preparations = [model.preprocessors[features.index(each)].to_plain() for each in model.features]
    program.model.metadata_props.update(
        preparation=json.dumps(preparations[0]),
        preparations=json.dumps(preparations),
        feature_names=json.dumps(model.feature_names),
        classes=json.dumps(model.classes),
    )
    return program.model_proto
