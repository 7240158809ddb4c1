"""Hosts and ports."""

import ipaddress
import os
import socket

from voxmesh.core.settings import Settings
from voxmesh.errors import StartupError


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_ports_are_guarded(settings: Settings, is_gateway: bool) -> None:
    """Refuse to listen without a key where other machines can connect."""
    if settings.allow_anonymous or is_loopback(settings.host):
        return
    if not is_gateway and not settings.mesh_secret:
        remedy = "give every stage and gateway the same VOXMESH_MESH_SECRET, or"
    elif is_gateway and settings.wyoming_port is not None:
        remedy = "Wyoming has no key, so leave out --wyoming-port, or"
    elif is_gateway and not settings.has_api_key:
        remedy = "set VOXMESH_API_KEY or --api-keys, or"
    else:
        return
    raise StartupError(
        f"other machines can reach --host {settings.host}: {remedy} add --allow-anonymous to serve whoever connects"
    )


def check_port_is_free(host: str, port: int | None, option: str) -> None:
    """Report a port that is in use now, before any model loads."""
    if not port:
        return
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise cannot_listen(host, port, option, error) from None


def cannot_listen(host: str, port: int, option: str, error: OSError) -> StartupError:
    reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
    return StartupError(f"cannot listen on {join_address(host, port)}; try another {option} ({reason})")
