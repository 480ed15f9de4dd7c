"""`exeunt run`."""

from __future__ import annotations

import logging
import os
import sys
import threading
from contextlib import suppress

import click

from exeunt import ActorStuck, Killed, ShutdownIncomplete, StartError, System
from exeunt._cli.target import load
from exeunt._rules.reasons import gave_up
from exeunt._runtime import run_tree
from exeunt.events import ActorExited, ActorStarted, ChildRestarted, DeadLetter, Event

log = logging.getLogger("exeunt")

_EXIT_GRACE = 5.0


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    show_default=True,
    help="Starts and clean exits are info; dead letters are debug.",
)
@click.argument("target")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(log_level: str, target: str, arguments: tuple[str, ...]) -> None:
    """Run a tree of actors until it ends.

    TARGET is module:attr or file.py:attr. It names a spec, or a function that is given ARGUMENTS
    and returns one. SIGTERM or Ctrl-C shuts the tree down in order, and a second one kills it.
    """
    spec = load(target, arguments)
    logging.basicConfig(
        level=log_level.upper(), format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%X"
    )
    system = System(inspect=True)
    system.subscribe(_log_event)
    try:
        root, signals = run_tree(system, spec)
    except (StartError, ShutdownIncomplete, ActorStuck) as error:
        raise click.ClickException(str(error)) from None
    finally:
        _exit_in_time()
    reason = root.exit_reason
    if signals == 1 and reason == Killed():
        return  # the kill at its shutdown_timeout is part of an orderly shutdown, and was logged
    if reason is not None and (reason.is_abnormal or gave_up(reason)):
        raise click.ClickException(root.explain())


def _log_event(event: Event) -> None:
    """Log routine events. The runtime logs abnormal exits itself."""
    match event:
        case ActorStarted(ref):
            log.info("%s started", ref)
        case ActorExited(ref, reason) if not (reason.is_abnormal or gave_up(reason)):
            log.info("%s", ref.explain())
        case ChildRestarted(ref, supervisor, restarts=restarts):
            log.info("%s is restart %d under %s", ref, restarts, supervisor)
        case DeadLetter():
            log.debug("%r", event)


def _exit_in_time() -> None:
    """Force an exit after a grace: Python joins threads, and one that no actor owns may not end."""

    def leave() -> None:
        main = threading.main_thread()
        if names := [t.name for t in threading.enumerate() if not t.daemon and t is not main]:
            click.echo(f"Error: These threads are stuck, and were left behind: {names}", err=True)
            with suppress(Exception):
                sys.stdout.flush()
            os._exit(1)

    timer = threading.Timer(_EXIT_GRACE, leave)
    timer.daemon = True
    timer.start()
