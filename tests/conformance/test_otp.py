import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.conformance.corpora import corpus


def check_corpus(*options):
    otp = corpus("otp")
    scenarios = otp / "scenarios.jsonl"
    adapter = [sys.executable, Path(__file__).with_name("otp_adapter.py"), *options]
    check = [sys.executable, otp / "check.py", scenarios, "--", *adapter]
    done = subprocess.run(check, capture_output=True, text=True)
    count = len(scenarios.read_text().splitlines())
    assert f"{count} of {count} scenarios agree" in done.stdout
    assert (done.returncode, done.stderr) == (0, "")


def test_every_scenario_recorded_from_otp_agrees(loop_name):
    check_corpus(f"--{loop_name}")


def test_they_agree_under_twenty_seeds():
    corpus("otp")
    with ThreadPoolExecutor(2) as pool:
        assert len(list(pool.map(check_corpus, [f"--seed={seed}" for seed in range(20)]))) == 20


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_a_missing_corpus_is_skipped_unless_required(required, outcome, monkeypatch, tmp_path):
    monkeypatch.setenv("EXEUNT_REQUIRE_CORPORA", required)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="not there") as caught:
        corpus("otp", tmp_path)
    assert caught.type is outcome.Exception
