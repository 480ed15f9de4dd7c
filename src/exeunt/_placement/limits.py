"""The limit on a message's size, for every placement that pickles its messages."""

from __future__ import annotations

from functools import partial

from exeunt._rules.checks import check_count
from exeunt._runtime import Packer

MAX_MESSAGE_SIZE = 256 * 2**20


def check_message_size(size: int) -> None:
    check_count("max_message_size", size, least=1024)


def packer(limit: int) -> Packer:
    # Not at the top, since it loads cloudpickle and `import exeunt` must not.
    from exeunt._placement.codec import pack_message

    return partial(pack_message, limit)
