"""The optional parts of an install."""

import json
import sys
from importlib.metadata import distribution
from urllib.parse import urlsplit
from urllib.request import url2pathname


def install_hint(extra: str) -> str:
    """The command that installs an extra. It names the clone, since `pip install voxmesh` could get another project."""
    origin = json.loads(distribution("voxmesh").read_text("direct_url.json") or "{}")
    if "dir_info" not in origin:
        return f'in a clone of voxmesh, run: {sys.executable} -m pip install ".[{extra}]"'
    editable = "-e " if origin["dir_info"].get("editable") else ""
    return f'run: {sys.executable} -m pip install {editable}"{url2pathname(urlsplit(origin["url"]).path)}[{extra}]"'
