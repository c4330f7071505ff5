"""`chainrule export`: a run as an ONNX file."""

import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from chainrule.errors import import_extra
from chainrule.inference import describe_runs, load
from chainrule.inference.predict import writable
from chainrule.model import Model
from chainrule.phrases import dimensions
from chainrule.runs.files import write_whole

OPSET = 18


class _Exported(nn.Module):
    """The stock layers, and after them what `predict` makes of their logits."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network = model.predictor.network.to_torch(0).float()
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


def export_onnx(path: Path, output: Path) -> list[str]:
    """Returns the lines to print."""
    import_extra("onnxscript", "onnx")
    model = load(path)
    target = writable(output, (".onnx",))
    shape = model.preprocessors[0].features.shape
    exported = _Exported(model).eval()
    example = torch.zeros(2, *shape)
    names = list(exported(example))

    # The exporter remarks on its own internals, and on packages that the model does not use.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            exported,
            (example,),
            input_names=["features"],
            output_names=names,
            dynamic_shapes=({0: "rows"},),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.model.metadata_props.update(
        preparation=json.dumps(model.checkpoints[0].preparation),
        feature_names=json.dumps(model.feature_names),
        classes=json.dumps(model.classes),
    )
    write_whole(target, program.model_proto.SerializeToString())
    return [
        *describe_runs(path, model),
        f"Input: features, float32, rows × {dimensions(shape)}, "
        "as chainrule.load(PATH).prepare(rows) makes them",
        f"Outputs: {', '.join(names)}",
        f"Wrote {output}",
    ]
