"""The rules of Holon: agents, work, tasks, waits and prompts, with no I/O.

Internal: programs import `holon_bus.api`.
"""
