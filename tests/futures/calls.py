"""What the tests have workers do. Workers import this, so it avoids pytest."""

import ctypes
import os
import signal
import subprocess
import threading
import time

LEAKED = []


class Board:
    """Files, by which a test and its calls see and wait for each other."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, *words):
        with open(self.folder / name, "a") as file:
            print(*words, file=file)

    def read(self, name, at_least=1):
        path = self.folder / name
        while len(lines := path.read_text().split("\n")[:-1] if path.exists() else []) < at_least:
            time.sleep(0.005)
        return lines

    def pids(self, name="began"):
        return [int(word) for word in self.read(name)[-1].split()]

    def wait(self, name="gate"):
        self.write("began", os.getpid())
        self.read(name)
        return os.getpid()

    def hang(self, how="in C"):
        """With a descendant in a session of its own, and a thread that would hold up an exit."""
        child = subprocess.Popen(["sleep", "1000"], start_new_session=True)
        threading.Thread(target=time.sleep, args=(1000,)).start()
        self.write("began", os.getpid(), child.pid)
        while how == "in Python":
            try:
                time.sleep(1000)
            except BaseException:
                continue
        hang_in_c()


def hang_in_c():
    while True:
        ctypes.PyDLL(None).sleep(1000)


def segfault():
    import faulthandler
    import resource

    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def fail(error=None):
    raise error or ValueError("no")


def leak(size=80 * 2**20):
    LEAKED.append(b"x" * size)
    return os.getpid()


ACTS = {
    "nothing": lambda: None,
    "nap": lambda: time.sleep(0.01),
    "raise": fail,
    "hang": hang_in_c,
    "segfault": segfault,
    "exit": lambda: os._exit(3),
    "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "leak": leak,
}


def act(folder, number, what):
    """A plain function with plain arguments, so that its calls go in batches."""
    with open(os.path.join(folder, "ran"), "a") as file:
        print(number, file=file)
    ACTS[what]()
    return number


def echo(value):
    return value


def pid_of(_):
    return os.getpid()


def call(function, *args):
    return function(*args)


class Pickled:
    """Counts how often it is pickled in this process."""

    count = 0

    def __reduce__(self):
        Pickled.count += 1
        return int, ()


class Loads:
    """Calls a function as it is unpickled."""

    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        return self.function, ()
