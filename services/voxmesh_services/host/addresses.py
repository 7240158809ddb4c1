"""Hosts and ports."""

import os
import socket

from voxmesh.errors import StartupError


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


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
