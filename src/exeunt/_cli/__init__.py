"""The `exeunt` command."""

import click

from exeunt._cli.chart import chart
from exeunt._cli.inspect import top, tree, why
from exeunt._cli.run import run
from exeunt._cli.store import store
from exeunt._cli.swarm import swarm
from exeunt._runtime import IS_COMPILED

_KERNEL = "compiled kernel" if IS_COMPILED else "interpreted kernel"


@click.group()
@click.version_option(package_name="exeunt", message=f"%(prog)s, version %(version)s ({_KERNEL})")
def main() -> None:
    """An actor runtime in which every ending is accounted for."""


for command in (run, tree, top, why, chart, store, swarm):
    main.add_command(command)
