import json
import os
import signal
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from random import Random

ROOT = Path(__file__).parents[2]


def test_sigkill_loses_no_acknowledged_step_and_shows_no_half_step(store_url, tmp_path):
    rng, log = Random(0), tmp_path / "log"
    aimed = [f"{count} {when}" for count in range(1, 11) for when in ("before", "after")]
    command = [sys.executable, "-m", "tests.durable.crasher", store_url, log]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    recovered = []
    with subprocess.Popen(command, cwd=ROOT, text=True, bufsize=1, **pipes) as forker:
        for doom in [*aimed, *[""] * 200, "40 after"]:
            print(doom, file=forker.stdin)
            pid, step, snapshot = json.loads(forker.stdout.readline())
            if not doom:
                time.sleep(rng.uniform(0, 0.01))  # where the kill lands
                os.kill(pid, signal.SIGKILL)
            assert int(forker.stdout.readline()) == signal.SIGKILL
            parity = "odd" if step % 2 else "even"
            assert snapshot["states"] == [f"left.{parity}", f"right.{parity}"]
            assert snapshot["context"] == {"n": step, "m": step}
            recovered.append(step)

    acknowledged, effects = 0, []
    for life, step in zip(log.read_text().split("opened\n")[1:], recovered, strict=True):
        assert acknowledged <= step <= acknowledged + 1
        lines = [line.split() for line in life.splitlines()]
        acknowledged = max([step, *(int(line[1]) for line in lines if line[0] == "ack")])
    for line in map(str.split, log.read_text().splitlines()):
        if line[0] == "effect":
            assert line[2] == f"it:{line[1]}:0"
            effects.append(int(line[1]))
    # Only the effect that was under way is repeated, and none is skipped.
    assert {later - earlier for earlier, later in pairwise(effects)} == {0, 1}
    assert effects[0] == 1 and len(effects) - effects[-1] < len(recovered) < effects[-1]
