"""Recognises loopback addresses, without a DNS look-up."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Returns whether a host is a loopback IP address or the name `localhost`."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
