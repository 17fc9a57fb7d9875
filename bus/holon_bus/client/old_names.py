"""Attributes that have moved to `Client.internal`."""

from holon_bus.client.internal import Internal
from holon_bus.client.internal.files import Files
from holon_bus.client.internal.health import Health
from holon_bus.client.internal.overview import Overview


class OldNames:
    @property
    def internal(self) -> Internal:
        raise NotImplementedError

    @property
    def overview(self) -> Overview:
        return self.internal.overview

    @property
    def files(self) -> Files:
        return self.internal.files

    @property
    def health(self) -> Health:
        return self.internal.health
