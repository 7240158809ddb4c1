"""What `voxmesh doctor` says of a GPU. A script stands in for NVIDIA's control program."""

import shutil

import pytest
import torch
from click.testing import CliRunner

from helpers import VOICES_V1
from voxmesh.errors import StartupError
from voxmesh_services.cli import doctor


@pytest.fixture
def install_control(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "MPS_CONTROL", str(tmp_path / "control"))
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path / "pipes"))

    def install(script):
        (tmp_path / "control").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "control").chmod(0o755)

    return install


def test_mps_is_running_only_if_its_daemon_answers(install_control, tmp_path, monkeypatch):
    assert doctor.mps_status().startswith("not running")
    (tmp_path / "pipes").mkdir()
    assert doctor.mps_status().startswith(f"unknown: {tmp_path / 'pipes'} exists")
    install_control("exit 1")
    assert doctor.mps_status().startswith("not running")
    install_control('read command; test "$command" = get_server_list')
    assert doctor.mps_status().startswith("running")
    install_control("exec sleep 5")
    monkeypatch.setattr(doctor, "MPS_TIMEOUT_SECONDS", 0.05)
    assert doctor.mps_status().endswith("did not answer")


def test_the_doctor_shows_mps_beside_a_card_and_a_kernel_that_stops_startup(install_control, monkeypatch):
    def fail(_):
        raise StartupError("the norm kernel failed its check")

    install_control("exit 0")
    monkeypatch.setattr("voxmesh.engine.self_check.relative_error", fail)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**30, 2**31))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
    result = CliRunner().invoke(doctor.doctor, ["--device=cpu"])
    assert "MPS       running" in result.output
    assert result.exit_code == 1 and "the norm kernel failed its check" in result.output


def test_the_doctor_counts_stored_voices_and_fails_on_a_damaged_one(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "ERROR_LIMITS", {})
    folder = shutil.copytree(VOICES_V1, tmp_path / "voices")
    result = CliRunner().invoke(doctor.doctor, [f"--voices-dir={folder}"])
    assert result.exit_code == 0 and f"voices    2 in {folder}\n" in result.output
    (sample := next(folder.rglob("sample"))).unlink()
    result = CliRunner().invoke(doctor.doctor, [f"--voices-dir={folder}"])
    assert result.exit_code == 1 and f"FAILED: {sample.parent}: the voice's recording is damaged" in result.output
