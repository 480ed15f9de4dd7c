import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@contextmanager
def started(*arguments):
    command = [sys.executable, "-X", "utf8", "-m", "exeunt", "run", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=HERE, encoding="utf-8", **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def until(process, wanted):
    assert any(line.strip() == wanted for line in process.stdout)


def finish(process):
    out, err = process.stdout.read(), process.stderr.read()
    return process.wait(), out.splitlines(), err


def run(*arguments):
    with started(*arguments) as process:
        return finish(process)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("target", ["trees:tree", "trees.py:tree"])
def test_a_signal_shuts_down_in_order(target, number):
    with started(target) as process:
        until(process, "ready b")
        process.send_signal(number)
        status, out, err = finish(process)
    assert (status, out) == (0, ["stopping b", "released b", "stopping a", "released a"])
    assert "INFO    b#3 started" in err and "app#1 stopped with Shutdown()" in err


def test_a_second_signal_kills():
    with started("trees:tree", "slow") as process:
        until(process, "ready b")
        process.terminate()
        until(process, "stopping b")
        process.terminate()
        status, out, err = finish(process)
    assert (status, sorted(out)) == (1, ["released a", "released b"])
    assert err.endswith("Error: app#1 killed ← a second signal cut the shutdown short\n")


@pytest.mark.parametrize(
    ("manner", "text"),
    [
        ("deaf", "b#3 is stuck in _work() (b#3 killed ← app#1 gave up waiting after 0.2 s"),
        ("spin", "b#3, which is in _work(), is stuck and blocks its thread"),
        ("leaky", "These threads are stuck, and were left behind: ['leak']"),
    ],
)
def test_what_is_stuck_is_named_and_does_not_hang_the_exit(manner, text):
    with started("trees:tree", manner, "3600" if manner == "leaky" else "0.2") as process:
        until(process, "ready b")
        process.terminate()
        status, _, err = finish(process)
    assert status == 1 and text in err.rpartition("Error: ")[2]


def test_a_root_that_gives_up_explains_why():
    status, _, err = run("trees:tree", "crash")
    explanation = (
        "app#1 gave up ← 4 restarts in 3600 s ← b#6 panic in _work(): OSError('disk full')"
    )
    assert (status, err.splitlines()[-1]) == (1, f"Error: {explanation}")


def test_a_failed_start_explains_why():
    status, _, err = run("trees:tree", "stillborn")
    assert status == 1 and err.endswith("b#3 panic in on_start(): OSError('no port')\n")


def test_a_tree_that_ends_by_itself_and_the_arguments_that_it_is_given():
    assert run("--log-level", "error", "trees:done")[::2] == (0, "")
    status, out, _ = run("trees:echo", "--help", "-x", "a b")
    assert (status, out[0]) == (0, "('--help', '-x', 'a b')")
    assert run("trees:Service.spec", "mine", "done")[1][0] == "ready mine"


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["trees"], "Write module:attr or file.py:attr"),
        (["nowhere.deep:tree"], "There is no module 'nowhere.deep'"),
        ([".trees:tree"], "is not a module's name"),
        (["nowhere.py:tree"], "There is no file 'nowhere.py'"),
        (["trees:nothing"], "has no 'nothing'"),
        (["trees:number"], "gave int, not a spec"),
        (["trees:Service"], "Write 'trees:Service.spec'"),
        (["trees:Service.spec"], "missing a required argument"),
        (["trees:done", "extra"], "takes no arguments"),
        (["trees:tree", "1", "2", "3"], "too many positional arguments"),
    ],
)
def test_a_wrong_target_gets_one_clear_line(arguments, text):
    status, out, err = run(*arguments)
    assert (status, out, len(err.splitlines())) == (2, [], 1) and text in err


def test_an_error_in_the_targets_own_code_keeps_its_traceback(tmp_path):
    (tmp_path / "app.py").write_text("import nowhere\n")
    status, _, err = run(f"{tmp_path / 'app.py'}:tree")
    assert status == 1 and 'app.py", line 1' in err and "'nowhere'" in err


def test_a_root_that_is_killed_at_its_shutdown_timeout_is_logged_and_exits_0():
    with started("trees:slow") as process:
        until(process, "ready only")
        process.terminate()
        status, _, err = finish(process)
    assert status == 0 and "killed ← the system gave up waiting after 0.1 s" in err
