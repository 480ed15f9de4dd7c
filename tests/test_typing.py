import json
import re
import subprocess
import sys
from pathlib import Path

CASES = Path(__file__).with_name("typing_cases") / "calls.py"
WRONG = {n for n, line in enumerate(CASES.read_text().splitlines(), 1) if line.endswith("# wrong")}


def run(*command):
    done = subprocess.run([sys.executable, "-m", *command, CASES], capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


def test_mypy_objects_to_exactly_the_wrong_lines():
    output = run("mypy", "--strict")
    assert {int(n) for n in re.findall(r"calls\.py:(\d+): error", output)} == WRONG, output


def test_pyright_objects_to_exactly_the_wrong_lines():
    output = run("pyright", "--outputjson", "--pythonpath", sys.executable)
    errors = [d for d in json.loads(output)["generalDiagnostics"] if d["severity"] == "error"]
    assert {error["range"]["start"]["line"] + 1 for error in errors} == WRONG, output
