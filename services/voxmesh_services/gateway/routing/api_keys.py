"""The keys of --api-key and --api-keys, and the callers that they stand for."""

import hashlib
import logging
import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, ValidationError

from voxmesh.core.settings import Settings
from voxmesh.core.text_files import read_yaml_mapping
from voxmesh.errors import StartupError
from voxmesh_services.gateway.routing.callers import CALLER, Caller
from voxmesh_services.host.rpc import bearer_key

log = logging.getLogger(__name__)
NAME_PATTERN = re.compile(r"[\w .@+/-]{1,64}")
YAML_NULLS = ("~", "null", "Null", "NULL")
FIELD_RULES = {
    "key": "needs a key of ASCII characters without spaces",
    "max_requests": "needs a whole number for max_requests",
    "max_conversations": "needs a whole number for max_conversations",
}


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    key: Annotated[
        list[Annotated[str, Field(pattern="^[!-~]+$")]],
        BeforeValidator(lambda key: [key] if isinstance(key, str) else key),
        Field(min_length=1),
    ]
    max_requests: NonNegativeInt | None = None
    max_conversations: NonNegativeInt | None = None


def _digest(key: str) -> str:
    """Keys are looked up by digest, so the time of a lookup tells nothing about them."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _parse_entry(where: str, value: Any) -> _Entry:
    fields = value if isinstance(value, dict) else {"key": value}
    try:
        entry = _Entry.model_validate({str(name).replace("-", "_"): item for name, item in fields.items()})
    except ValidationError as error:
        rule = FIELD_RULES.get(str(error.errors()[0]["loc"][0]), f"may hold only {', '.join(FIELD_RULES)}")
        raise StartupError(f"{where} {rule}") from None
    if any(key in YAML_NULLS for key in entry.key):
        raise StartupError(f"{where} {FIELD_RULES['key']}")
    return entry


def read_callers(path: Path) -> dict[str, Caller]:
    """Return the callers by the digests of their keys. Errors give positions, since any text may be a key."""
    if not path.is_file():
        raise StartupError("--api-keys must name a YAML file, with a `name: key` on each line")
    callers: dict[str, Caller] = {}
    for number, (name, value) in enumerate(read_yaml_mapping(path, as_text=True).items(), 1):
        where = f"{path}: entry {number}"
        if not NAME_PATTERN.fullmatch(str(name)):
            raise StartupError(f"{where} needs a name of up to 64 letters, digits, spaces and _.@+/-")
        entry = _parse_entry(where, value)
        for digest in set(map(_digest, entry.key)):
            if digest in callers:
                raise StartupError(f"{where} has the same key as {callers[digest].name}")
            callers[digest] = Caller(name, entry.max_requests, entry.max_conversations, digest)
    return callers


class ApiKeys:
    """Each lookup first reads the file again if it has changed. A file that is broken changes nothing."""

    def __init__(self, settings: Settings) -> None:
        self.are_required = settings.has_api_key
        self._path = settings.api_keys
        digest = settings.api_key and _digest(settings.api_key)
        self._unnamed = {digest: Caller(key_digest=digest)} if digest or not self.are_required else {}
        self._version = self._file_version()
        self._named = read_callers(Path(self._path)) if self._path else {}
        if self._path and not self._named:
            raise StartupError(f"{self._path} holds no key; write a `name: key` on each line")

    def authenticate(self, authorization: str) -> bool:
        """Set `CALLER` from an Authorization header. Return False if its key is needed and unknown."""
        caller = self.find(_digest(bearer_key(authorization)) if self.are_required else "")
        CALLER.set(caller or Caller())
        return caller is not None

    def find(self, key_digest: str) -> Caller | None:
        self._reload_if_changed()
        return self._named.get(key_digest) or self._unnamed.get(key_digest)

    def has_name(self, name: str) -> bool:
        self._reload_if_changed()
        return any(caller.name == name for caller in self._named.values())

    def _file_version(self) -> tuple[int, ...]:
        """`stat` follows links, so this also changes when Kubernetes swaps a volume's link."""
        try:
            stat = os.stat(self._path)
        except OSError:
            return ()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

    def _reload_if_changed(self) -> None:
        if not self._path or (version := self._file_version()) == self._version:
            return
        self._version = version
        try:
            self._named = read_callers(Path(self._path))
        except (StartupError, OSError) as error:
            log.error("the keys stay as they were: %s", error)
        else:
            log.log(logging.INFO if self._named else logging.ERROR, "%s holds %d keys", self._path, len(self._named))
