"""The files in --voices-dir. Every function here blocks. docs/cloning.md describes the format.

A voice is the folder OWNER/NAME, where both are digests, so no client's text reaches a path. One rename creates or
deletes it. That also keeps names unique among gateways that share the store, since it fails if the folder exists.
"""

import errno
import hashlib
import logging
import os
import re
import secrets
import shutil
import threading
import time
import unicodedata
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from voxmesh.errors import Conflict, InvalidInput, NotFound, StartupError

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
METADATA_FILE = "voice.json"
SAMPLE_FILE = "sample"
UNNAMED_OWNER_FOLDER = "default"
NAMED_OWNER_PREFIX = "key-"
VOICE_ID = re.compile(r"voice_([0-9a-f]{24})[0-9a-f]{24}")  # its folder, and then a random part
TEMPORARY_PREFIX = ".tmp-"
ABANDONED_SECONDS = 3600  # an older temporary folder was left by a gateway that crashed
FOLDER_MODE = 0o770  # recordings are personal, so other users of the machine may not read them


class _Versioned(BaseModel):
    format_version: int


class StoredVoice(_Versioned):
    """The contents of voice.json. Unknown keys are ignored, so a later release may add some within a version."""

    id: str
    name: str
    owner: str  # the name of the API key; empty for one without a name
    created_at: int
    type: Literal["audio_sample", "prompt"]
    sample_sha256: str
    transcript: str = ""
    consent: str = ""
    prompt: str = ""


class UnreadableVoice(Conflict):
    """Its files are damaged, or of a later format."""


def _folder_name(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]


def _voice_folder_name(id_or_name: str) -> str:
    if match := VOICE_ID.fullmatch(id_or_name):
        return match[1]
    return _folder_name(unicodedata.normalize("NFC", id_or_name).casefold())


def new_voice_id(name: str) -> str:
    return f"voice_{_voice_folder_name(name)}{secrets.token_hex(12)}"


class VoiceStore:
    def __init__(self, root: Path, max_voices: int) -> None:
        """`max_voices` is for each owner."""
        self._root = root
        self._max_voices = max_voices
        self._add_lock = threading.Lock()
        try:
            root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"--voices-dir {root} cannot be made into a folder: {error.strerror}") from None

    def _owner_folder(self, owner: str) -> Path:
        return self._root / (f"{NAMED_OWNER_PREFIX}{_folder_name(owner)}" if owner else UNNAMED_OWNER_FOLDER)

    def _folder(self, owner: str, id_or_name: str) -> Path:
        return self._owner_folder(owner) / _voice_folder_name(id_or_name)

    def get(self, owner: str, id_or_name: str) -> StoredVoice:
        voice = _read_metadata(self._folder(owner, id_or_name))
        if voice is None or (VOICE_ID.fullmatch(id_or_name) and voice.id != id_or_name):
            raise _not_found(id_or_name)
        return voice

    def voices(self, owner: str) -> list[StoredVoice]:
        """Return them oldest first. One that cannot be read is logged and left out."""
        voices = []
        for folder in _voice_folders(self._owner_folder(owner)):
            try:
                if voice := _read_metadata(folder):
                    voices.append(voice)
            except (UnreadableVoice, OSError) as error:
                _warn_once(f"{folder} is left out: {error}")
        return sorted(voices, key=lambda voice: (voice.created_at, voice.name))

    def read_sample(self, owner: str, voice: StoredVoice) -> bytes:
        try:
            return _read_sample(self._folder(owner, voice.id), voice)
        except UnreadableVoice:
            self.get(owner, voice.id)  # this raises instead if the voice has just been deleted or replaced
            raise

    def check_can_add(self, owner: str, name: str) -> None:
        if self._folder(owner, name).exists():
            raise _name_taken(name)
        if len(_voice_folders(self._owner_folder(owner))) >= self._max_voices:
            raise InvalidInput(f"the limit of {self._max_voices:,} voices for each key is reached; delete one")

    def add(self, voice: StoredVoice, sample: bytes) -> None:
        folder = self._folder(voice.owner, voice.id)
        folder.parent.mkdir(FOLDER_MODE, exist_ok=True)
        _remove_abandoned(folder.parent)
        temporary = _temporary_beside(folder)
        temporary.mkdir(FOLDER_MODE)
        try:
            _write(temporary / SAMPLE_FILE, sample)
            _write(temporary / METADATA_FILE, f"{voice.model_dump_json(indent=2)}\n".encode())
            _sync_folder(temporary)
            with self._add_lock:
                self.check_can_add(voice.owner, voice.name)
                temporary.rename(folder)
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ENOTEMPTY):  # another gateway was first
                raise _name_taken(voice.name) from None
            raise
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
        _sync_folder(folder.parent)
        _sync_folder(self._root)

    def delete(self, owner: str, id_or_name: str) -> str:
        """Return the voice's id. One that cannot be read is deleted only by its name, which is then returned."""
        try:
            voice_id = self.get(owner, id_or_name).id
        except UnreadableVoice:
            if VOICE_ID.fullmatch(id_or_name):  # the id may be that of an earlier voice of the same name
                raise
            voice_id = id_or_name
        folder = self._folder(owner, id_or_name)
        try:
            temporary = folder.rename(_temporary_beside(folder))
        except FileNotFoundError:
            raise _not_found(id_or_name) from None
        _sync_folder(folder.parent)
        shutil.rmtree(temporary, ignore_errors=True)
        _remove_abandoned(folder.parent)
        return voice_id


def check_store(root: Path) -> tuple[int, list[str]]:
    """Read every owner's voices with their recordings. Return the number that are whole, and a line for each other."""
    num_whole = 0
    problems = []
    for owner_folder in [*root.glob(UNNAMED_OWNER_FOLDER), *sorted(root.glob(f"{NAMED_OWNER_PREFIX}*"))]:
        for folder in _voice_folders(owner_folder):
            try:
                if voice := _read_metadata(folder):
                    _read_sample(folder, voice)
                    num_whole += 1
            except (UnreadableVoice, OSError) as error:
                problems.append(f"{folder}: {error}")
    return num_whole, problems


def _voice_folders(owner_folder: Path) -> list[Path]:
    try:
        return [path for path in owner_folder.iterdir() if not path.name.startswith(".") and path.is_dir()]
    except FileNotFoundError:
        return []


def _read_metadata(folder: Path) -> StoredVoice | None:
    """Return None if there is no such voice."""
    if not folder.exists():
        return None
    try:
        text = (folder / METADATA_FILE).read_bytes()
    except FileNotFoundError:
        if not folder.exists():  # it has just been deleted
            return None
        text = b""
    with suppress(ValidationError):
        if (version := _Versioned.model_validate_json(text).format_version) > FORMAT_VERSION:
            raise UnreadableVoice(f"the voice has the format version {version}, which needs a later release of voxmesh")
        voice = StoredVoice.model_validate_json(text)
        if _voice_folder_name(voice.id) == _voice_folder_name(voice.name) == folder.name:
            return voice
    raise UnreadableVoice(f"the voice's {METADATA_FILE} is damaged; delete the voice by its name, and create it again")


def _read_sample(folder: Path, voice: StoredVoice) -> bytes:
    with suppress(FileNotFoundError):
        sample = (folder / SAMPLE_FILE).read_bytes()
        if hashlib.sha256(sample).hexdigest() == voice.sample_sha256:
            return sample
    raise UnreadableVoice("the voice's recording is damaged; delete the voice, and create it again")


@lru_cache(1024)
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _not_found(id_or_name: str) -> NotFound:
    return NotFound(f"there is no stored voice {id_or_name!r:.70}")


def _name_taken(name: str) -> Conflict:
    return Conflict(f"a voice is already named {name!r}; delete it, or choose another name")


def _temporary_beside(folder: Path) -> Path:
    return folder.with_name(f"{TEMPORARY_PREFIX}{secrets.token_hex(12)}")


def _remove_abandoned(owner_folder: Path) -> None:
    for path in owner_folder.glob(f"{TEMPORARY_PREFIX}*"):
        with suppress(OSError):  # another gateway may be removing it too
            if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(path)


def _write(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
