import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

from tests.store.stores import ROOT


def test_the_examples_two_workers_share_one_cart(tmp_path):
    def call(method, path, **headers):
        connection = HTTPConnection("127.0.0.1", port)
        try:
            connection.request(method, f"/carts/ada{path}", headers=headers)
            return (response := connection.getresponse()).status, json.load(response)
        finally:
            connection.close()

    def add(key):
        status, body = call("POST", "?item=tea&price=0.01", **{"Idempotency-Key": str(key)})
        assert status == 200
        return body["worker"]

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, ROOT / "examples/shop.py", str(port)]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as server, ThreadPoolExecutor(8) as pool:
        try:
            started = (line for line in server.stderr if "startup complete" in line)
            assert next(started) and next(started)
            workers, added = set(), 0
            while len(workers) < 2:
                workers.update(pool.map(add, 2 * [*range(added, added := added + 20)]))
            assert call("POST", "?item=car&price=100")[0] == 400
            assert call("GET", "") == (
                200,
                {"items": ["tea"] * added, "total": f"{added / 100:.2f}"},
            )
        finally:
            server.terminate()
        assert "Traceback" not in server.stderr.read()
