"""The command's light import of Lightning must not show."""

import os
import subprocess
import sys


def test_torchvision_may_be_installed(command, tmp_path):
    """torchmetrics imports it where it finds it, and it imports torch's compiler."""
    site = tmp_path / "site"
    (site / "torchvision-0.26.0.dist-info").mkdir(parents=True)
    (site / "torchvision-0.26.0.dist-info" / "METADATA").write_text("Name: torchvision\nVersion: 0.26.0\n")
    (site / "torchvision.py").write_text("import torch._dynamo.utils\ntransforms = None\n")
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    done = command("train", "trainer.max_epochs=1", env=os.environ | {"PYTHONPATH": path})
    assert (done.returncode, done.stderr) == (0, "")


def test_the_whole_of_torchmetrics_and_of_the_compiler_can_still_be_had():
    program = """
import sys
from chainrule.sweep import imports

imports.own_process = True
with imports.heavy_imports():
    from chainrule.training.metrics import RunMetrics
assert not {"torch._dynamo", "scipy.signal", "torchmetrics.classification"} & set(sys.modules)

from torchmetrics.classification import BinaryAccuracy
import torch._dynamo.utils, torchmetrics

assert issubclass(RunMetrics, torchmetrics.Metric) and issubclass(BinaryAccuracy, torchmetrics.metric.Metric)
print(torchmetrics.MeanMetric()(torch.tensor([1.0, 3.0])).item())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2.0\n"
