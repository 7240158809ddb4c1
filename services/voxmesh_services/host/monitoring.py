"""A process's logs, and its port for metrics."""

import logging
from collections.abc import Iterable, Mapping

from prometheus_client import REGISTRY, Metric, generate_latest, start_http_server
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


def serve_metrics(settings: Settings) -> None:
    if settings.metrics_port is not None:
        try:
            start_http_server(settings.metrics_port, settings.host)
        except OSError as error:
            raise StartupError(f"cannot listen on --metrics-port {settings.metrics_port}: {error}") from None


def merged_metrics(pages: Mapping[str, str]) -> bytes:
    """This process's metrics and other processes' pages, told apart by the label `replica`."""
    families: dict[str, Metric] = {}
    sources = {name: text_string_to_metric_families(page) for name, page in pages.items()}
    for replica, own in {"gateway": REGISTRY.collect(), **sources}.items():
        for family in own:
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += [
                sample._replace(labels=sample.labels | {"replica": replica}) for sample in family.samples
            ]

    class Merged(Collector):
        def collect(self) -> Iterable[Metric]:
            return families.values()

    return generate_latest(Merged())
