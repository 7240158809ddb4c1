"""A process's logs, and its port for metrics."""

import logging
from collections.abc import Iterable, Mapping, Sequence

from prometheus_client import REGISTRY, CollectorRegistry, Metric, generate_latest, start_http_server
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from pythonjsonlogger.json import JsonFormatter

from voxmesh.core.settings import Settings
from voxmesh.errors import StartupError


def set_up_logs(name: str, settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter(["levelname", "message"], static_fields={"stage": name}, timestamp=True)
        if settings.log_format == "json"
        else logging.Formatter(f"%(asctime)s {name} %(levelname)s %(message)s")
    )
    logging.basicConfig(handlers=[handler])
    for package in ("voxmesh", "voxmesh_services"):
        logging.getLogger(package).setLevel((settings.log_level or "info").upper())


def stage_registry(stage: str, stages_in_process: Sequence[str]) -> CollectorRegistry:
    """One stage's part of the process's metrics. A sample with no stage label goes to the first stage alone."""

    class StageCollector(Collector):
        def collect(self) -> Iterable[Metric]:
            for family in REGISTRY.collect():
                first = stages_in_process[0]
                family.samples = [sample for sample in family.samples if sample.labels.get("stage", first) == stage]
                yield family

    if len(stages_in_process) == 1:
        return REGISTRY
    registry = CollectorRegistry()
    registry.register(StageCollector())
    return registry


def serve_metrics(settings: Settings, registry: CollectorRegistry = REGISTRY) -> None:
    if settings.metrics_port is not None:
        try:
            start_http_server(settings.metrics_port, settings.host, registry)
        except OSError as error:
            raise StartupError(f"cannot listen on --metrics-port {settings.metrics_port}: {error}") from None


def merged_metrics(pages: Mapping[str, str], key_name: str) -> bytes:
    """This process's metrics and other processes' pages, told apart by the label `replica`.

    A caller whose API key has a name is not shown the usage of other names.
    """
    families: dict[str, Metric] = {}
    sources = {name: text_string_to_metric_families(page) for name, page in pages.items()}
    for replica, replica_families in {"gateway": REGISTRY.collect(), **sources}.items():
        for family in replica_families:
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += [
                sample._replace(labels=sample.labels | {"replica": replica})
                for sample in family.samples
                if not key_name or sample.labels.get("key", key_name) == key_name
            ]

    class MergedCollector(Collector):
        def collect(self) -> Iterable[Metric]:
            return families.values()

    return generate_latest(MergedCollector())
