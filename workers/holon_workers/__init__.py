"""The processes that advance work: agent, host, router and timers."""
