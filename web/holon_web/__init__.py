"""The web workbench.

Internal: programs import `holon_bus.api`.
"""
