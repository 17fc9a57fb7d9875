"""The holon command."""
