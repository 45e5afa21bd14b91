"""Where a server listens. Beyond this computer it needs a key."""

import ipaddress
import os
import socket
from dataclasses import dataclass

from inkgpt.recipes.command_line import flag

KEY_VARIABLE = "INKGPT_API_KEY"


@dataclass
class ListeningArguments:
    host: str = flag("127.0.0.1", "The address to listen on. Any but this computer's own needs a key.")
    port: int = flag(8000, "0 takes a free one.")
    api_key: str | None = flag(None, f"Asked of every client. Better, set ${KEY_VARIABLE}: others can see flags.")

    def __post_init__(self) -> None:
        self.api_key = (self.api_key or os.environ.get(KEY_VARIABLE, "")).strip() or None
        if not self.api_key and not is_loopback(self.host):
            raise ValueError(f"--host {self.host!r} is open to other computers: set ${KEY_VARIABLE} or --api_key")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise ValueError("the key travels in an HTTP header, so it must be printable ASCII")
        if not 0 <= self.port < 2**16:
            raise ValueError(f"--port is {self.port}; it must be from 0 to 65535")

    def bind(self) -> socket.socket:
        """Call it before a model is loaded, so that a port in use is found at once."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            listener = socket.create_server((self.host, self.port), family=family)
        except OSError as error:
            raise OSError(f"cannot listen on {self.host}, port {self.port}: {error.strerror}") from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or small writes can wait 40 ms
        return listener


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
