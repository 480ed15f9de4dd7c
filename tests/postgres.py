"""A real PostgreSQL server in a temporary folder, on a Unix socket alone."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from glob import glob
from pathlib import Path

from tests.needs import lacking


@contextmanager
def server():
    """Yields a function that gives the URL of a database by its name."""
    debian = sorted(glob("/usr/lib/postgresql/*/bin/initdb"))
    initdb = debian[-1] if debian else shutil.which("initdb")
    if initdb is None:
        lacking("PostgreSQL is not installed")
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root

    def run(program, *arguments):
        command = [Path(initdb).resolve().with_name(program), "-D", f"{folder}/data", *arguments]
        subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        run("initdb", "-A", "trust", "-U", "exeunt", "-E", "UTF8", "--no-sync")
        run("pg_ctl", "-w", "-l", "log", "-o", f"-k {folder} -c listen_addresses=", "start")
        try:
            yield lambda name: f"postgresql://exeunt@/{name}?host={folder}"
        finally:
            run("pg_ctl", "-w", "-m", "immediate", "stop")


def execute(url, sql):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(sql)
