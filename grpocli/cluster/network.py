"""Find the interface over which this node reaches the others."""

import ipaddress
import socket
from typing import Any

import psutil

from grpocli.cluster.placement import Placement


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def source_address(destination: str) -> str:
    """This node's address on the route to `destination`. Connecting a datagram socket sends nothing."""
    family, kind, _, _, endpoint = socket.getaddrinfo(destination, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(endpoint)
        return probe.getsockname()[0]


def own_address(placement: Placement, store: Any) -> str:
    """A collective. The master's name often means loopback on the master itself, which then asks a peer's address."""
    address = source_address(placement.address)
    store.set(f"grpocli/address/{placement.rank}", address)
    if not _is_loopback(address):
        return address
    for rank in range(placement.size):
        peer = store.get(f"grpocli/address/{rank}").decode()
        if not _is_loopback(peer):
            return source_address(peer)
    return address


def interface_with(address: str) -> str | None:
    for name, assigned in psutil.net_if_addrs().items():
        if any(each.address == address for each in assigned):
            return name
    return None
