"""The files in --voices-dir, and the checks on a recording to clone."""

import hashlib
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from helpers import QUESTION, VOICES_V1, encode_audio
from voxmesh.errors import Conflict, InvalidInput, NotFound, StartupError
from voxmesh.media.audio import decode_audio
from voxmesh.media.voice_sample import decode_voice_sample
from voxmesh_services.gateway.routing import voice_store
from voxmesh_services.gateway.routing.voice_store import StoredVoice, VoiceStore, check_store, new_voice_id

SPEECH = decode_audio(QUESTION.read_bytes(), 24000)


def add(store, name, owner="", sample=b"audio"):
    digest = hashlib.sha256(sample).hexdigest()
    fields = {"format_version": 1, "created_at": 0, "type": "audio_sample", "sample_sha256": digest}
    store.add(voice := StoredVoice(id=new_voice_id(name), name=name, owner=owner, **fields), sample)
    return voice


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def store(tmp_path):
    return VoiceStore(tmp_path / "voices", max_voices=3)


def test_a_folder_of_format_1_opens():
    """Never write this folder again: it stands for the data of users of the first release that stored voices."""
    store = VoiceStore(VOICES_V1, max_voices=3)
    [cloned], [designed] = store.voices(""), store.voices("shop")
    assert (
        cloned == store.get("", "narrator") == store.get("", "voice_663ee49c71db7d169dc507a3fe7a616de88b6b2a621cb1ba")
    )
    assert (
        designed
        == store.get("shop", "Café / guide")
        == store.get("shop", "voice_f7d337b1051068687d5f5709413b944c83872283f22bdd99")
    )
    assert (cloned.type, cloned.consent[:17]) == ("audio_sample", "A synthetic voice")
    assert (designed.type, designed.prompt) == ("prompt", "A calm woman's voice")
    for voice in (cloned, designed):
        assert voice.transcript == "What is the capital of France?"
        samples = decode_voice_sample(store.read_sample(voice.owner, voice), 30)
        assert len(samples) == pytest.approx(len(SPEECH), rel=0.05)
    assert check_store(VOICES_V1) == (2, [])


@pytest.mark.parametrize("name", ["../../outside", "/absolute", "..", ".tmp-a", "a\\b", "名前" * 32])
def test_no_name_is_a_path(store, tmp_path, name):
    voice = add(store, name, owner=name)
    paths = [path.relative_to(tmp_path / "voices").as_posix() for path in files_in(tmp_path)]
    digest = hashlib.sha256(name.encode()).hexdigest()[:24]
    assert paths == [f"key-{digest}/{digest}/sample", f"key-{digest}/{digest}/voice.json"]
    assert store.voices(name) == [voice]
    assert store.delete(name, name) == voice.id
    assert not files_in(tmp_path)


def test_each_owner_has_its_own_names_and_limit(store):
    mine = [add(store, name, "a") for name in ("Café", "two", "three")]
    with pytest.raises(InvalidInput, match="limit of 3 voices"):
        add(store, "four", "a")
    for action in (store.get, store.delete):
        with pytest.raises(NotFound):
            action("b", mine[0].id)
    add(store, "Café", "b")
    with pytest.raises(Conflict, match="already named"):
        add(store, "CAFE\u0301", "b")
    assert store.get("a", "café") == mine[0]


def test_the_id_of_a_deleted_voice_does_not_reach_a_new_one_of_its_name(store):
    old = add(store, "me")
    store.delete("", old.id)
    new = add(store, "me", sample=b"other")
    for action in (store.get, store.delete):
        with pytest.raises(NotFound):
            action("", old.id)
    with pytest.raises(NotFound):
        store.read_sample("", old)
    assert store.read_sample("", new) == b"other"


def test_of_gateways_that_store_one_name_at_once_one_wins(tmp_path):
    has_checked = threading.Barrier(4, timeout=30)

    class RacingStore(VoiceStore):
        def check_can_add(self, owner, name):
            super().check_can_add(owner, name)
            has_checked.wait()

    with ThreadPoolExecutor(4) as threads:
        tries = [threads.submit(add, RacingStore(tmp_path, 3), "me", sample=bytes([index])) for index in range(4)]
    [winner] = [index for index, attempt in enumerate(tries) if not isinstance(attempt.exception(), Conflict)]
    assert VoiceStore(tmp_path, 3).read_sample("", tries[winner].result()) == bytes([winner])
    assert len(files_in(tmp_path)) == 2


def test_a_failed_write_leaves_nothing_and_what_a_crash_left_is_unseen_and_then_removed(store, tmp_path, monkeypatch):
    def fail(_):
        raise OSError("no space is left")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(os, "fsync", fail)
        add(store, "me")
    assert not files_in(tmp_path)
    add(store, "me")
    folder = files_in(tmp_path)[0].parent
    abandoned = shutil.copytree(folder, folder.with_name(".tmp-abandoned"))
    being_written = shutil.copytree(folder, folder.with_name(".tmp-new"))
    os.utime(abandoned, (0, 0))
    assert check_store(tmp_path / "voices") == (1, [])
    store.delete("", "me")
    assert not abandoned.exists() and being_written.exists()


@pytest.mark.parametrize(
    ("text", "message"), [("{", "voice.json is damaged"), ('{"format_version": 2}', "needs a later release")]
)
def test_an_unreadable_voice_harms_no_other_and_can_be_deleted(store, tmp_path, text, message):
    add(store, "bad")
    files_in(tmp_path)[1].write_text(text)
    good = add(store, "good")
    assert store.voices("") == [good]
    with pytest.raises(voice_store.UnreadableVoice, match=message):
        store.get("", "bad")
    num_whole, [problem] = check_store(tmp_path / "voices")
    assert num_whole == 1 and message in problem
    store.delete("", "bad")
    assert check_store(tmp_path / "voices") == (1, [])


def test_a_later_key_is_ignored_and_a_changed_recording_is_refused(store, tmp_path):
    voice = add(store, "me")
    sample, metadata = files_in(tmp_path)
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"later": 1}))
    assert store.get("", "me") == voice
    sample.write_bytes(b"other")
    with pytest.raises(voice_store.UnreadableVoice, match="recording is damaged"):
        store.read_sample("", voice)


def test_a_file_in_place_of_the_folder_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="cannot be made into a folder"):
        VoiceStore(tmp_path / "file", 3)


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (b"", "cannot be used"),
        (b"this is text" * 100, "cannot be used"),
        (np.zeros(48000), "is silent"),
        (np.full(48000, 0.3), "is silent"),
        (np.pad(SPEECH[12000:16800], 24000), "is silent"),
        (SPEECH[:20000], "too short"),
        (np.resize(SPEECH, 24000 * 4), "too long"),
    ],
    ids=["empty", "text", "zeros", "offset", "blip", "short", "long"],
)
def test_a_useless_recording_is_refused_with_its_reason(audio, message):
    with pytest.raises(InvalidInput, match=message):
        decode_voice_sample(audio if isinstance(audio, bytes) else encode_audio(audio, 24000), 3)


@pytest.mark.parametrize(("container", "codec"), [("mp3", "libmp3lame"), ("webm", "libopus"), ("mp4", "aac")])
def test_a_quiet_stereo_recording_of_exactly_the_limit_is_taken(container, codec):
    file = encode_audio(np.resize(SPEECH, 24000 * 3) / 50, 24000, container, codec, to_rate=48000, channels=2)
    samples = decode_voice_sample(file, 3)
    assert samples.dtype == np.float32 and 24000 * 2.9 < len(samples) <= 24000 * 3
