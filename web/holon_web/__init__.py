"""The web GUI's package."""
