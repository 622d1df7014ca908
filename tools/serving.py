"""Starts `spillway serve` on loopback, for the tests and tools that drive it from outside."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
# Long enough to download a small model first.
START_SECONDS = 900


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def ask(self, path: str, body: object = None) -> dict[str, Any]:
        """Posts `body`, or gets `path` if there is none."""
        method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
        with closing(http.client.HTTPConnection(HOST, self.port)) as connection:
            connection.request(method, path, text)
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"status {response.status}: {response.read().decode()}")
            return dict(json.load(response))

    def is_healthy(self) -> bool:
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=10)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except OSError:
                return False


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def apart(folder: str | Path) -> dict[str, str]:
    """Variables that keep the command away from the user's own settings, servers and chats."""
    return {"XDG_CONFIG_HOME": str(folder), "XDG_STATE_HOME": str(folder)}


@contextmanager
def serving(
    spillway: str | Path,
    model: str | Path,
    flags: list[str],
    state: Path,
    port: int | None = None,
    log: int | None = None,
) -> Iterator[Server]:
    """A server that is ready for requests, and keeps its saved conversations in `state`.

    Its standard error goes to `log`, as `subprocess` takes it.
    """
    port = port or free_port()
    command = [str(spillway), "serve", str(model), "--port", str(port), *flags]
    environment = os.environ | {"SPILLWAY_STATE_DIR": str(state)}
    environment.pop("SPILLWAY_API_KEY", None)
    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen(
            command, env=environment | apart(home), stdin=subprocess.DEVNULL, stderr=log
        ) as process,
    ):
        try:
            server, deadline = Server(process, port), time.monotonic() + START_SECONDS
            while not server.is_healthy():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{' '.join(command)} did not start")
                time.sleep(0.05)
            yield server
        finally:
            process.kill()
