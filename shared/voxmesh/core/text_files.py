"""Text and YAML files as users save them."""

import io
import json
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from voxmesh.errors import StartupError

# Text that is copied from a web page has no-break spaces where YAML's syntax needs plain ones.
SYNTAX_SPACES = re.compile(r"(?:^|(?<=[:,\-\[{]))[ \xa0]+|(?<![ \xa0])[ \xa0]+(?=[:#\]}]|$)", re.MULTILINE)


def decode_text(data: bytes, encoding: str | None = None) -> str:
    """Decode as `encoding`, else as a byte order mark says, else as UTF-8. Raise a ValueError that names the line."""
    encoding = encoding or json.detect_encoding(data)
    try:
        return io.StringIO(data.decode(encoding), newline=None).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ValueError(f"line {line} is not {encoding.removesuffix('-sig').upper()} text") from None


def read_text(path: Path) -> str:
    try:
        return decode_text(path.expanduser().read_bytes())
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"{path}: {error}; save the file as UTF-8") from None


def read_yaml_mapping(path: Path, as_text: bool = False) -> dict[Any, Any]:
    """With `as_text`, values stay as they are written, so 007 is not 7. No error quotes the file's secrets."""
    text = SYNTAX_SPACES.sub(lambda spaces: " " * len(spaces[0]), read_text(path))
    try:
        document = YAML(typ="base" if as_text else "safe", pure=True).load(text)
    except MarkedYAMLError as error:
        problem = "a duplicate key" if isinstance(error, DuplicateKeyError) else "not valid YAML"
        raise StartupError(f"{path}: {problem} at line {error.problem_mark.line + 1}") from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise StartupError(f"{path}: line {line} has a control character; delete it") from None
    except (YAMLError, ValueError, TypeError):
        raise StartupError(f"{path}: not valid YAML") from None
    if document and not isinstance(document, dict):
        raise StartupError(f"{path}: expected lines of the form `key: value`, with a space after the colon")
    return document or {}
