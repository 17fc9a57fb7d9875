"""The terminal workbench. Start at `app.py`; all that it knows comes through `link.py`."""
