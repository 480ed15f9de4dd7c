"""The settings that a worker copies from its host.

They are all that `multiprocessing`'s spawn passes on, and the levels of the loggers.
"""

from __future__ import annotations

import logging
import multiprocessing
import os
import sys
from typing import Any


def gather() -> dict[str, Any]:
    """Collect the settings, in the host."""
    loggers = list(logging.root.manager.loggerDict.items())
    levels = {name: lg.level for name, lg in loggers if isinstance(lg, logging.Logger) and lg.level}
    return {
        "path": search_path(),
        "argv": [str(word) for word in sys.argv],
        "levels": {"": logging.root.level, **levels},
        "authkey": bytes(multiprocessing.current_process().authkey),
        "start_method": multiprocessing.get_start_method(allow_none=True),
    }


def take_over(inherited: dict[str, Any], *, own_path_first: bool) -> None:
    """Apply what `gather` collected, in the worker."""
    path = inherited["path"]
    sys.path[:] = dict.fromkeys(sys.path + path if own_path_first else path + sys.path)
    sys.argv[:] = inherited["argv"]
    for name, level in inherited["levels"].items():
        logging.getLogger(name).setLevel(level)
    multiprocessing.current_process().authkey = inherited["authkey"]
    if inherited["start_method"] is not None:
        multiprocessing.set_start_method(inherited["start_method"], force=True)


def search_path() -> list[str]:
    """`sys.path` with every entry absolute, since an actor may change the working directory."""
    try:
        here = os.getcwd()
    except OSError:  # the folder has been deleted
        return [entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
    return [os.path.normpath(os.path.join(here, e)) for e in sys.path if isinstance(e, str)]


def tracker_descriptor() -> int | None:
    """The pipe to `multiprocessing`'s resource tracker, if that is running.

    The tracker removes shared memory at the program's end. A worker that started its own would have
    the host's memory removed at the worker's end.
    """
    module = sys.modules.get("multiprocessing.resource_tracker")
    descriptor: int | None = module._resource_tracker._fd if module else None
    return descriptor


def use_tracker(descriptor: int) -> None:
    from multiprocessing import resource_tracker

    tracker: Any = resource_tracker._resource_tracker
    tracker._fd = descriptor
