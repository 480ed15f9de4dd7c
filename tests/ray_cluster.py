"""A real Ray cluster of two nodes that contacts nothing beyond this machine.

    python -m tests.ray_cluster ARGUMENTS...

runs `python ARGUMENTS...` where `cluster()` may be called. By default Ray probes a public DNS
address and cloud metadata addresses, even with usage statistics off. Before raising its pinned
version, read its source for new probes.
"""

import ctypes
import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_open_telemetry": "0",
}
BOOTSTRAP = "ray_bootstrap_config.yaml"  # nothing but this file stops the metadata probes
NODE = {"node_ip_address": "127.0.0.1", "num_gpus": 0, "object_store_memory": 2**27}

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1


def keep_to_loopback():
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "Could not give Ray a network namespace of its own")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))


def add_node(nodes, **resources):
    return nodes.add_node(num_cpus=2, resources=resources, **NODE)


@contextmanager
def cluster():
    """Both nodes have the resource "either". Only the second has "second"."""
    if not (QUIET.items() <= os.environ.items() and (Path.home() / BOOTSTRAP).exists()):
        raise RuntimeError("Run this through `python -m tests.ray_cluster`, as the Makefile does.")
    import ray
    from ray.cluster_utils import Cluster

    head = {"include_dashboard": False, "dashboard_host": "127.0.0.1", "no_monitor": True}
    nodes = Cluster()
    try:
        nodes.add_node(num_cpus=2, resources={"either": 100}, **NODE, **head)
        add_node(nodes, either=100, second=100)
        ray.init(address=nodes.address, _node_ip_address="127.0.0.1")
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()


def main():
    if sys.platform == "linux" and os.geteuid() == 0:
        keep_to_loopback()
    # Ray keeps Unix sockets in its folder, so the path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, BOOTSTRAP).write_text("{}")
        env = {**os.environ, **QUIET, "HOME": home, "RAY_TMPDIR": home}
        return subprocess.run([sys.executable, *sys.argv[1:]], env=env).returncode


if __name__ == "__main__":
    sys.exit(main())
