"""Which addresses the page reader may connect to."""

import asyncio
import ipaddress
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from grpo_jax.tools.calls import ToolError
from grpo_jax.types import InputError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_UNICAST_V6 = ipaddress.ip_network("2000::/3")
# An IPv4 address in the last four bytes: mapped, or behind NAT64.
_WRAPPERS = tuple(map(ipaddress.ip_network, ("::ffff:0:0/96", "64:ff9b::/96")))
# Tunnels and protocol assignments, which some versions of Python call global.
_SPECIAL = tuple(map(ipaddress.ip_network, ("192.0.0.0/24", "2001::/23", "2002::/16")))


def is_public(address: Address) -> bool:
    if any(address in wrapper for wrapper in _WRAPPERS):
        address = ipaddress.IPv4Address(address.packed[-4:])
    is_unicast = not address.is_multicast if address.version == 4 else address in _UNICAST_V6
    return address.is_global and is_unicast and not any(address in net for net in _SPECIAL)


def read_networks(names: Sequence[str]) -> tuple[Network, ...]:
    try:
        return tuple(map(ipaddress.ip_network, names))
    except ValueError as error:
        raise InputError(f"Give networks such as 10.1.0.0/16: {error}.") from None


async def _look_up(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in found]


@dataclass(frozen=True)
class AddressGuard:
    allowed: Sequence[Network] = ()  # Private ones that may be read all the same.
    look_up: Callable[[str], Awaitable[Sequence[str]]] = _look_up

    async def addresses(self, host: str) -> list[Address]:
        """Connect to these, and not to the name, which a second look-up could send elsewhere."""
        try:
            found = list(map(ipaddress.ip_address, dict.fromkeys(await self.look_up(host))))
        except (OSError, ValueError):
            found = []
        if not found:
            raise ToolError("no such host")
        if not all(is_public(a) or any(a in network for network in self.allowed) for a in found):
            raise ToolError("that address is private")
        return found
