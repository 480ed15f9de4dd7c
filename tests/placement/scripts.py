"""Runs whole programs, as scripts with no `__main__` guard."""

import subprocess
import sys
from contextlib import contextmanager

PRELUDE = """
import ctypes, logging, os, signal, subprocess, sys, threading
from exeunt import *

# Whether a turn is slow depends on the machine.
logging.getLogger("exeunt").addFilter(lambda record: "kept the event loop" not in record.msg)

class Worker(Actor):
    ask_timeout = 60

    def call(self, function, *args):
        return function(*args)

    def rest(self):
        subprocess.Popen(["sleep", "1000"], start_new_session=True)

    def hog(self):
        print("hogging", flush=True)
        ctypes.PyDLL(None).sleep(1000)

    def block(self):
        print("blocked", flush=True)
        threading.Event().wait()

    def on_stop(self, reason):
        print("stopped with", reason, flush=True)

def spawn(system, placement, **options):
    return system.spawn(Worker.spec().options(placement=placement, **options)).result()
"""


@contextmanager
def program(tmp_path, text, *arguments, flags=()):
    (tmp_path / "script.py").write_text(PRELUDE + text)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-W", "error", *flags, tmp_path / "script.py", *arguments]
    with subprocess.Popen(command, start_new_session=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def output(tmp_path, text, *arguments, flags=()):
    """The lines that a program prints, less those of `on_stop`. It must end well."""
    with program(tmp_path, text, *arguments, flags=flags) as process:
        out, errors = process.communicate()
    assert (process.returncode, errors) == (0, ""), errors
    return [line for line in out.splitlines() if not line.startswith("stopped with")]
