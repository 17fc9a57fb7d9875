"""The GitHub tools."""

from holon.tools.tool import Tool

TOOLS: tuple[type[Tool], ...] = ()
