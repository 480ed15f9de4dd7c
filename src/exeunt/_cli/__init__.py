"""The `exeunt` command."""

import click

from exeunt._cli.chart import chart
from exeunt._cli.run import run
from exeunt._cli.swarm import swarm


@click.group()
@click.version_option(package_name="exeunt")
def main() -> None:
    """An actor runtime in which every ending is accounted for."""


main.add_command(run)
main.add_command(chart)
main.add_command(swarm)
