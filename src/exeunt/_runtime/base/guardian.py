"""Runs one command, and makes sure that none of its processes is left afterwards.

This is a script, for a bare interpreter of its own: nothing in the command, and no fault in the
host, can keep it from acting. As a subreaper it inherits every orphan below it, so it finds even
those that called setsid. It ends them all when the command ends, when told to, or when the host is
gone, and exits only once it has reaped them.

It talks on the socket whose descriptor is its last argument. The host first sends this code, then
the command, and then one byte for each signal. It answers with lines: `pid N` or `error ERRNO`,
`signalled N` for a signal that it gets itself, `status N`, and last `done 0`.
"""

import marshal
import os
import select
import sys

try:
    import _signal as signal  # type: ignore[import-not-found]  # `signal` doubles the start-up time
except ImportError:
    import signal

TO_ALL = 128  # added to a signal's number: send it to the descendants too

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_INTERVAL = 0.25


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def descendants() -> list[int]:
    """Every process below this one, from both the lists of children and a scan of /proc.

    Under `hidepid` the scan misses some, which their parents' lists still name.
    """
    found = children_of(os.getpid())
    for pid in found:
        found += children_of(pid)
    return list(dict.fromkeys(found + scan_for_descendants()))


def children_of(pid: int) -> list[int]:
    found: list[int] = []
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/children", "rb") as children:
                found += map(int, children.read().split())
    except OSError:
        pass
    return found


def scan_for_descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for entry in os.listdir("/proc") if os.path.isdir("/proc") else ():
        try:
            if entry.isdigit():
                with open(f"/proc/{entry}/stat", "rb") as stat:
                    parent = int(stat.read().rpartition(b")")[2].split()[1])
                children.setdefault(parent, []).append(int(entry))
        except (OSError, IndexError):
            continue
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return found


class Guardian:
    def __init__(self, host: int, control: int) -> None:
        self.host = host
        self.control = control
        self.pid = 0
        self.ended = False

    def run(self) -> None:
        argv, env, passed = marshal.loads(self.read(int.from_bytes(self.read(4), "big")))
        prctl(_PR_SET_CHILD_SUBREAPER, 1)
        prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)  # in case it is suspended when the host ends
        # A standard stream that the host has closed must not be the next pipe or file.
        while (nowhere := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(nowhere, True)
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        try:
            self.launch(argv, env, passed)
            self.watch(woken)
        finally:
            while self.reap():
                self.signal_all(signal.SIGKILL)
                if select.select([woken], [], [], _POLL_INTERVAL)[0]:
                    os.read(woken, 4096)
            if sys.platform != "linux":
                self.signal_all(signal.SIGKILL)
            self.say(b"done 0")

    def launch(self, argv: list[bytes], env: dict[bytes, bytes], passed: list[int]) -> None:
        failure, report = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.setpgid(0, 0)
                prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                for number in (signal.SIGPIPE, signal.SIGXFSZ):
                    signal.signal(number, signal.SIG_DFL)
                os.execvpe(argv[0], argv, env)
            except OSError as error:
                os.write(report, b"%d" % (error.errno or 0))
            finally:
                os._exit(127)
        # A pipe must close when the command closes it, so no copy may stay here.
        for descriptor in (report, *passed):
            os.close(descriptor)
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(nowhere, descriptor)
        errno = os.read(failure, 20)
        self.say(b"error %s" % errno if errno else b"pid %d" % self.pid)

    def watch(self, woken: int) -> None:
        """Return when it is time to kill whatever is left."""
        poll = select.poll()
        for descriptor in (woken, self.control):
            poll.register(descriptor, select.POLLIN)
        lenient = False  # all were signalled, and the host will order the kill after the grace
        # The host's forks may hold the socket open, so the parent's pid is checked too.
        while self.reap() and (lenient or not self.ended) and os.getppid() == self.host:
            for descriptor, _ in poll.poll(_POLL_INTERVAL * 1000):
                orders = os.read(descriptor, 4096)
                if descriptor == woken:
                    for number in set(orders) - {signal.SIGCHLD}:
                        self.say(b"signalled %d" % number)
                    continue
                if not orders or TO_ALL + signal.SIGKILL in orders:
                    return
                for order in orders:
                    if order > TO_ALL:
                        lenient = True
                        self.signal_all(order - TO_ALL)
                    elif not self.ended:
                        send(self.pid, order)

    def reap(self) -> bool:
        """Reap the children that have exited. Returns whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self.pid:
                self.ended = True
                self.say(b"status %d" % os.waitstatus_to_exitcode(status))

    def signal_all(self, number: int) -> None:
        found = descendants() if sys.platform == "linux" else []
        # Until the command has been reaped, no other group can have its id.
        if self.pid and not (self.ended and sys.platform == "linux"):
            found = [-self.pid, *(pid for pid in found if not is_in_group(pid, self.pid))]
        for pid in found:
            send(pid, number)

    def read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += os.read(self.control, size - len(data)) or sys.exit()
        return data

    def say(self, line: bytes) -> None:
        try:
            os.write(self.control, line + b"\n")
        except OSError:
            return  # the host is gone


def is_in_group(pid: int, group: int) -> bool:
    try:
        return os.getpgid(pid) == group
    except OSError:
        return False


def send(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except OSError:
        return  # it is gone, or has become another user's


if __name__ == "__main__":
    host, control = map(int, sys.argv[-2:])
    os.set_inheritable(control, False)
    try:
        Guardian(host, control).run()
    finally:
        os._exit(0)
