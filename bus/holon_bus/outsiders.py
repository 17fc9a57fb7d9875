"""Outside NATS publishers. Each source has an account and a stream of its own."""

from urllib.parse import quote

from holon.sources import Source
from holon_bus import layout
from holon_bus.home import Home
from holon_bus.server.embedded import bus_url, without_credentials


def address(home: Home, source: Source) -> str:
    """The URL, credentials included, that a source's publishers connect to."""
    first = without_credentials(bus_url(home)).split(",")[0]
    scheme, _, place = first.rpartition("://")
    return f"{scheme or 'nats'}://source-{source.name}:{quote(source.secret, safe='')}@{place}"


def subject(source: Source) -> str:
    """Where they publish. It is not Holon's subject of that name, being in another account."""
    return layout.events(source.name)
