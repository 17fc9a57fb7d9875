"""Event sources. Each turns a delivery into events."""
