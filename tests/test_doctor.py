import re
import tempfile

import pytest

from omni_batch.doctor import doctor
from omni_batch.errors import RunError


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def verdicts(printed):
    return dict(pair[::-1] for pair in re.findall(r"^(pass|FAIL)  (\w+)", printed, re.MULTILINE))


@pytest.mark.release
@pytest.mark.release_only
def test_it_passes_here_and_leaves_no_model_behind(capsys, tmp_path):
    doctor()

    printed = capsys.readouterr().out
    assert re.search(r"vllm(-cpu)? \d+\.\d+.*torch \d", printed)
    assert verdicts(printed).items() >= {"generation": "pass", "capture": "pass", "images": "pass"}.items()
    assert not list(tmp_path.glob("omni_batch*"))


def test_it_fails_when_capture_is_wrong(capsys, watched, monkeypatch):
    monkeypatch.setenv("WATCHED_FAULT", "shifted_states")

    with pytest.raises(RunError, match="failed capture"):
        doctor()

    assert (
        verdicts(capsys.readouterr().out).items()
        >= {"generation": "pass", "capture": "FAIL", "images": "pass"}.items()
    )
