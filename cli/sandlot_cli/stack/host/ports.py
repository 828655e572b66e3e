"""Checks and picks TCP ports."""

import os
import random
import socket

from sandlot_cli.errors import CliError

# Below the kernel's range for outgoing connections, which could take a port during a restart.
_PICKED_PORTS = range(20000, 32768)
_CANDIDATES = 100


def check_free(host: str, port: int) -> None:
    """Raises `OSError` if a server could not listen there."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    socket.create_server((host, port), family=family).close()


def reason(error: OSError) -> str:
    """The system's error text, without the address that Python appends."""
    return os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"


def free_port(host: str = "127.0.0.1") -> int:
    refusal = None
    for port in random.SystemRandom().sample(_PICKED_PORTS, _CANDIDATES):
        try:
            check_free(host, port)
        except OSError as error:
            refusal = reason(error)
        else:
            return port
    raise CliError(f"cannot listen on any port of {host}: {refusal}")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
