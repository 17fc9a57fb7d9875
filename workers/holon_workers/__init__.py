"""The processes that advance work: agent, host, router and timers.

Internal: programs import `holon_bus.api`.
"""
