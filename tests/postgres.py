"""A real PostgreSQL server in a temporary folder, on a Unix socket alone."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from glob import glob
from pathlib import Path

from tests.needs import lacking

_OTHERS = (
    "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    " AND backend_type = 'client backend'"
)


class Server:
    """Called with a database's name, it gives the URL."""

    def __init__(self, initdb, folder, durable):
        self._fsync = "on" if durable else "off"  # no test cuts the power
        self._programs, self._folder = Path(initdb).resolve().parent, folder
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(folder, self._user)
        self._run("initdb", "-A", "trust", "-U", "exeunt", "-E", "UTF8", "--no-sync")

    def __call__(self, name):
        return f"postgresql://exeunt@/{name}?host={self._folder}"

    def start(self):
        options = f"-k {self._folder} -c listen_addresses= -c fsync={self._fsync}"
        self._run("pg_ctl", "-w", "-l", "log", "-o", options, "start")

    def stop(self, mode="fast"):
        self._run("pg_ctl", "-w", "-m", mode, "stop")

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", f"{self._folder}/data", *arguments]
        options = {"user": self._user, "cwd": self._folder, "stdout": subprocess.DEVNULL}
        subprocess.run(command, check=True, **options)


@contextmanager
def server(durable=False):
    debian = sorted(glob("/usr/lib/postgresql/*/bin/initdb"))
    initdb = debian[-1] if debian else shutil.which("initdb")
    if initdb is None:
        lacking("PostgreSQL is not installed")
    # From a disk, a hundred databases can take half a minute to delete.
    roomy = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 4 * 2**30
    with tempfile.TemporaryDirectory(dir="/dev/shm" if roomy and not durable else None) as folder:
        (running := Server(initdb, folder, durable)).start()
        try:
            yield running
        finally:
            running.stop("immediate")


def execute(url, sql):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else []


def end_sessions(url):
    execute(url, f"SELECT pg_terminate_backend(pid, 60000) {_OTHERS}")


@contextmanager
def frozen(url):
    """The database's present sessions give no answer."""
    pids = [pid for (pid,) in execute(url, f"SELECT pid {_OTHERS}")]
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


@contextmanager
def files_limited(url, size):
    """The database's present sessions can grow no file past `size`, as on a full disk."""

    def limit(to):
        for pid in pids:
            subprocess.run(["prlimit", f"--pid={pid}", f"--fsize={to}:"], check=True, user=user)

    pids = [pid for (pid,) in execute(url, f"SELECT pid {_OTHERS} AND application_name = 'exeunt'")]
    user = "postgres" if os.geteuid() == 0 else None
    limit(size)
    try:
        yield
    finally:
        limit("unlimited")
