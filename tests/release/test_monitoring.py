"""The chart's dashboard and alerts ask only for metrics, labels and values that the mesh has."""

import json
import re
import subprocess

import pytest
from prometheus_client.metrics import MetricWrapperBase
from ruamel.yaml import YAML

from cluster import program
from helpers import ROOT
from voxmesh import errors
from voxmesh.core import metrics

SUFFIXES = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_sum", "_count"]}
SCRAPE_LABELS = {"namespace", "app_kubernetes_io_instance"}
LABELS = {"up": set()} | {
    metric._name + suffix: {*metric._labelnames, *(["le"] if suffix == "_bucket" else [])}
    for metric in vars(metrics).values()
    if isinstance(metric, MetricWrapperBase)
    for suffix in SUFFIXES[metric._type]
}


@pytest.fixture(scope="module")
def queries():
    command = [program("helm"), "template", "calls", ROOT / "deploy/helm/voxmesh", "--namespace=voice"]
    rendered = subprocess.check_output([*command, "--set=dashboard.enabled=true,alerts.enabled=true"])
    objects = {document["kind"]: document for document in YAML(typ="safe", pure=True).load_all(rendered)}
    assert objects["ConfigMap"]["metadata"]["labels"]["grafana_dashboard"] == "1"
    panels = json.loads(objects["ConfigMap"]["data"]["voxmesh.json"])["panels"]
    alerts = [rule["expr"] for rule in objects["PrometheusRule"]["spec"]["groups"][0]["rules"]]
    assert all('namespace="voice",app_kubernetes_io_instance="calls"' in query for query in alerts)
    return alerts + [target["expr"] for panel in panels for target in panel["targets"]]


def test_names_and_labels_are_real(queries):
    for query in queries:
        selectors = re.findall(r"(\w+)\{(.*?)\}", query)
        grouped = {label for labels in re.findall(r"by \((.*?)\)", query) for label in labels.split(", ")}
        assert len(selectors) >= max(1, query.count("voxmesh_")), query
        for name, matchers in selectors:
            assert SCRAPE_LABELS <= {*re.findall(r"(\w+)=", matchers), *grouped} <= LABELS[name] | SCRAPE_LABELS, query


def test_status_codes_are_real(queries):
    asked = {code for query in queries for codes in re.findall(r'code=~?"(.*?)"', query) for code in codes.split("|")}
    assert asked and asked <= {getattr(kind, "code", "") for kind in vars(errors).values()}


def test_every_error_that_is_the_servers_fault_counts_for_the_failure_alert(queries):
    [codes] = [codes for query in queries if "> 0.01" in query for codes in re.findall(r'code=~"(.*?)"', query)]
    kinds = [errors.MeshError, *errors.MeshError.__subclasses__()]
    assert set(codes.split("|")) == {kind.code for kind in kinds if kind.http_status >= 500}


def test_every_metric_is_shown(queries):
    families = {re.sub("_(total|bucket|sum|count)$", "", name) for name in LABELS}
    assert {name for name in families if name not in " ".join(queries)} == set()
