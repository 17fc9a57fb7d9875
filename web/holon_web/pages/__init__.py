"""A page is a module here with a `router`, and with a `MENU` if the menu is to lead to it."""

PAGES = (
    "home",
    "inbox",
    "work",
    "tasks",
    "files",
    "events",
    "search",
    "usage",
    "library",
    "settings",
    "agents",
    "welcome",
)
"""In the order of the menu."""
