"""The HTTP client by which a service or a webhook is called."""

import ipaddress
from typing import Any

import httpx


def http_client(url: str, **options: Any) -> httpx.Client:
    """Makes a client for `url`. On loopback it ignores the environment's proxies, which cannot reach this machine's."""
    # A client that is given a transport reads no proxy variable, and still reads those that name certificates.
    transport = httpx.HTTPTransport() if is_loopback(httpx.URL(url).host) else None
    return httpx.Client(transport=transport, **options)


def is_loopback(host: str) -> bool:
    """Tells whether a host's name or address means this machine. So does 0.0.0.0, which `serve` may print."""
    name = host.lower().removesuffix(".")
    if name == "localhost" or name.endswith(".localhost"):
        return True
    try:
        address = ipaddress.ip_address(name.removeprefix("::ffff:"))
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified
