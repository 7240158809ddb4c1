"""Text and YAML files as users save them."""

import io

import pytest
from click.testing import CliRunner

from voxmesh.core.settings import load_settings
from voxmesh.errors import InvalidInput, StartupError
from voxmesh.reading.lexicon import load_lexicon
from voxmesh_services.cli.say import _read_text, say
from voxmesh_services.gateway.routing.api_keys import read_callers

TEXT = "A café.\nIt costs £5.\n"
READERS = load_settings, read_callers, lambda path: load_lexicon(str(path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_say_reads_utf_8_and_what_a_byte_order_mark_says(encoding):
    assert _read_text(io.BytesIO(TEXT.replace("\n", "\r\n").encode(encoding))) == TEXT


def test_say_guesses_no_other_encoding():
    data = b"Hello.\nIt costs \xa35."
    assert _read_text(io.BytesIO(data), "cp1252") == "Hello.\nIt costs £5."
    assert "line 2 is not UTF-8 text; save the file as UTF-8, or name its --encoding" in str(
        CliRunner().invoke(say, [], data).exception
    )
    for encoding, message in [("klingon", "is unknown"), ("hex", "is unknown"), ("ascii", "line 2 is not ASCII")]:
        with pytest.raises(InvalidInput, match=message):
            _read_text(io.BytesIO(data), encoding)
    with pytest.raises(InvalidInput, match="not plain text"):
        _read_text(io.BytesIO(b"RIFF\0\0\0\0WAVE"))


def test_no_break_spaces_from_a_web_page_read_as_spaces(tmp_path):
    clean = "host : a  # here\nreplicas:\n  talker: 2 \ndevices: { talker: cpu, vocoder: cpu }\nvoice:\n  - x\n  - y\n"
    (first := tmp_path / "clean.yaml").write_text(clean)
    (second := tmp_path / "pasted.yaml").write_text(clean.replace(" ", "\xa0"))
    assert load_settings(second) == load_settings(first) != load_settings()
    second.write_text("lexicon: my\xa0words.yaml")
    assert load_settings(second).lexicon == "my\xa0words.yaml"


@pytest.mark.parametrize("read", READERS)
def test_a_yaml_file_that_is_not_text_is_told_its_line_and_the_remedy(tmp_path, read):
    (path := tmp_path / "file.yaml").write_bytes("# one\n# two\n# café\n".encode("cp1252"))
    with pytest.raises(StartupError, match="line 3 is not UTF-8 text; save the file as UTF-8"):
        read(path)
    path.write_text("# one\n# \x1b[0m\n")
    with pytest.raises(StartupError, match="line 2 has a control character"):
        read(path)
