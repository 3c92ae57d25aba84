"""Connections between nodes, at the addresses that their libraries would give to each other."""

import contextlib
import secrets
import socket
import threading
from collections.abc import Sequence

from doctor.facts import Fact
from doctor.facts.cluster import Unreached
from doctor.threads import in_parallel

CONNECT_SECONDS = 5.0
MAX_THREADS = 64


class Listener(Fact, frozen=True):
    node: str
    address: str
    port: int
    greeting: str  # tells it from whatever else may answer at that address


def listen(node: str, address: str) -> Listener:
    """Greets every caller, for as long as this process lives."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    server, greeting = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN), secrets.token_hex(8)

    def greet() -> None:
        while True:
            with contextlib.suppress(OSError), server.accept()[0] as caller:
                caller.sendall(greeting.encode())

    threading.Thread(target=greet, daemon=True).start()
    return Listener(node, address, server.getsockname()[1], greeting)


def unreached_among(listeners: Sequence[Listener]) -> list[Unreached]:
    errors = in_parallel(_connection_error, listeners, MAX_THREADS)
    return [Unreached(each.node, each.address, error) for each, error in zip(listeners, errors, strict=True) if error]


def _connection_error(listener: Listener) -> str | None:
    try:
        with socket.create_connection((listener.address, listener.port), CONNECT_SECONDS) as call:
            heard = call.recv(len(listener.greeting))
    except TimeoutError:
        return f"no answer in {CONNECT_SECONDS:g} s"
    except OSError as error:
        return str(error.strerror).lower()
    return None if heard == listener.greeting.encode() else "something else answered"
