"""Which addresses an agent may fetch from. These are decisions only: nothing here connects."""

import contextlib
import fnmatch
import re
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from holon.records import HolonError
from holon.settings import FetchSettings

Address = IPv4Address | IPv6Address

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_V6 = ip_network("2000::/3")
# Some versions of Python call these global. The last is Azure's service for its own machines.
_NOT_PUBLIC = [ip_network(n) for n in ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32")]


def is_public(address: Address) -> bool:
    address = _unwrapped(address)
    if address.version == 6 and address not in _GLOBAL_V6:
        return False
    special = address.is_multicast or any(address in network for network in _NOT_PUBLIC)
    return address.is_global and not special


def check(rules: FetchSettings, host: str, port: int, addresses: Sequence[Address] = ()) -> None:
    """Raises unless the host, and every address that it has, may be reached."""
    for address in (None, *addresses):
        if is_listed(rules.denied_hosts, host, port, address):
            raise HolonError("forbidden", f"{host} is refused: it is in web.fetch.denied_hosts.")
    for address in addresses:
        if not (is_public(address) or is_listed(rules.allowed_hosts, host, port, address)):
            raise HolonError(
                "forbidden",
                f"{host} is refused: {address} is not a public address.",
                "Only the operator can allow it, in the setting web.fetch.allowed_hosts.",
            )


def is_listed(entries: Sequence[str], host: str, port: int, address: Address | None = None) -> bool:
    """An entry is a name, a glob, an address or a network, with or without a port."""
    return any(_matches(entry, host, port, address) for entry in entries)


def _matches(entry: str, host: str, port: int, address: Address | None) -> bool:
    entry = entry.strip().lower()
    if "://" in entry:  # A pasted URL stands for its host.
        entry = entry.split("/")[2]
    if split := re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,5})/?", entry):
        if int(split[2]) != port:
            return False
        entry = split[1]
    entry = entry.strip("[]").rstrip("./")
    with contextlib.suppress(ValueError):
        network = ip_network(entry, strict=False)
        return _unwrapped(address or ip_address(host)) in network
    with contextlib.suppress(UnicodeError):
        entry = entry.encode("idna").decode()
    return fnmatch.fnmatchcase(host.lower().rstrip("."), entry)


def _unwrapped(address: Address) -> Address:
    """The IPv4 address that an IPv6 one leads to, if it stands for one."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address
