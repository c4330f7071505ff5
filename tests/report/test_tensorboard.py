"""What a user would see, read back from the real TensorBoard's HTTP API."""

import json
import re
import shlex

import numpy as np
import pytest

from chainrule.report.compare import compare
from chainrule.report.dashboards import write_hparams
from chainrule.runs.run import read_curves, read_records
from chainrule.training.probe import SAMPLED_VALUES


def hparams_rows(server):
    """The page's own request: every column is filtered by the domain that its heading declares."""
    experiment = server.get("plugin/hparams/experiment", request="{}")
    filters = [
        {"hparam": info["name"], "filterDiscrete": info["domainDiscrete"]}
        if "domainDiscrete" in info
        else {"hparam": info["name"], "filterInterval": info["domainInterval"]}
        for info in experiment["hparamInfos"]
    ]
    request = {"colParams": filters, "allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 1000}
    answer = server.get("plugin/hparams/session_groups", request=json.dumps(request))
    return {group["name"]: group for group in answer["sessionGroups"]}


@pytest.mark.parametrize("load_fast", ["auto", "false"], ids=["rust loader", "python loader"])
def test_a_sweep_reads_back(train, sweep, serve, load_fast):
    common = "seed=0,1,2", "model.dropout=0.2", "trainer.max_epochs=4", "logging.every=2"
    train(*common, "optim=sgd,adamw")
    results = train(*common, "trainer.patience=3", "optim.lr=0.5").set_index("run")
    records, _ = read_records(sweep)
    server = serve("--logdir", sweep, "--load_fast", load_fast)

    runs = server.runs(9 + 3 + 1)
    means = {run for run in runs if run.startswith("mean/")}
    assert runs - means == {"summary", *(record.folder.name for record in records)}
    assert not any("hp_metric" in tags for tags in server.get("plugin/scalars/tags").values())

    rows = hparams_rows(server)
    for record in records:
        row = rows[record.folder.name]
        assert row["hparams"]["optim"] == record.choices["optim"]
        assert row["hparams"]["optim.lr"] == record.value("optim.lr")
        assert row["hparams"]["trainer.patience"] == json.dumps(record.value("trainer.patience"))
        metrics = {metric["name"]["tag"]: metric["value"] for metric in row["metricValues"]}
        expected = {f"best/{name}": value for name, value in record.metrics.items()}
        assert metrics == pytest.approx(expected | {"best/epoch": record.best_epoch})
    for run, acc in results["val/acc"].items():
        assert server.scalars(run, "best/val/acc") == {results["best_epoch"][run]: pytest.approx(acc)}

    adamw = [record.folder for record in records if record.choices["optim"] == "adamw"]
    (mean,) = (run for run in means if "adamw" in run)
    for tag in ("train/loss", "val/acc", "generalization/gap"):
        curves = np.array([list(server.scalars(run.name, tag).values()) for run in adamw])
        np.testing.assert_allclose(curves, [read_curves(run)[tag] for run in adamw], rtol=1e-6)
        middle, spread = curves.mean(0), curves.std(0, ddof=1)
        band = {tag: middle, f"band/{tag}/low": middle - spread, f"band/{tag}/high": middle + spread}
        for name, expected in band.items():
            assert server.scalars(mean, name) == pytest.approx(dict(enumerate(expected, 1)), abs=1e-6)
    (category,) = server.get("plugin/custom_scalars/layout")["category"]
    assert "val/acc" in [chart["title"] for chart in category["chart"]]

    tags = server.get("plugin/histograms/tags")[adamw[0].name]
    assert {tag.partition("/")[0] for tag in tags} == {"weights", "gradients", "activations"}
    sizes = []
    for tag in (tag for tag in tags if tag.startswith("weights/")):
        *_, (_, step, bins) = server.get("plugin/histograms/histograms", run=adamw[0].name, tag=tag)
        assert step == 4
        sizes.append(sum(count for _, _, count in bins))
    assert sorted(sizes) == [10, 64, 64 * 10, min(64 * 64, SAMPLED_VALUES)]
    assert "best_run/confusion" in server.get("plugin/images/tags")["summary"]


def test_every_run_is_a_row_whatever_its_values(store, folder, serve):
    values = [None, 3, "=1+1", "<b>", "[red]", [1, 2], True]
    records = [store({"model.option": value}) for value in values]
    records += [store({"optim.lr": 0.5}, status=status) for status in ("diverged", "failed", "interrupted")]
    write_hparams(folder, records[:2])
    write_hparams(folder, records)

    server = serve("--logdir", folder)
    assert len(server.runs(11)) == 11
    rows = hparams_rows(server)
    shown = [rows[record.folder.name]["hparams"] for record in records]
    texts = ["null", "3", "=1+1", "<b>", "[red]", "[1,2]", "true"]
    assert [row["model.option"] for row in shown[:7]] == texts
    assert [row["status"] for row in shown] == [record.status for record in records]


def test_the_printed_command_opens_only_the_best_configs(train, sweep, serve, capsys):
    results = train("seed=0,1", "optim.lr=0.0001,0.1", "trainer.max_epochs=1", "logging.figures=false")
    capsys.readouterr()
    compare(sweep, top=1)
    _, *arguments = shlex.split(re.findall("tensorboard .*", capsys.readouterr().out)[0])

    runs = serve(*arguments).runs(4)
    (mean,) = (run for run in runs if run.startswith("mean/") and "lr=0.1," in run)
    assert runs == {*results.query("`optim.lr` == 0.1")["run"], mean, "summary"}
