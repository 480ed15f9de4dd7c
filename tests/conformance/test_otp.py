import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SEEDS = int(os.environ.get("EXEUNT_OTP_SEEDS", "3"))


def check_corpus(*options):
    adapter = [sys.executable, HERE / "otp_adapter.py", *options]
    check = [sys.executable, HERE / "otp/check.py", HERE / "otp/scenarios.jsonl", "--", *adapter]
    done = subprocess.run(check, capture_output=True, text=True)
    assert "497 of 497 scenarios agree" in done.stdout
    assert (done.returncode, done.stderr) == (0, "")


def test_every_scenario_recorded_from_otp_agrees(loop_name):
    check_corpus(f"--{loop_name}")


@pytest.mark.parametrize("seed", range(SEEDS))
def test_they_agree_in_the_order_that_a_seed_chooses(seed):
    check_corpus(f"--seed={seed}")
