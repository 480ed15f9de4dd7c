"""Measures work in lines of Python run, which no machine's speed can change."""

import sys


class TooMuchWork(BaseException):
    pass


def lines_run(work, at_most=None):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        if at_most is not None and count > at_most:
            raise TooMuchWork(f"It has run over {at_most:,} lines.")
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count
