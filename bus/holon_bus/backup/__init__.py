"""Backups: one cut of the bus with the hosts' files, and a paused system made from it."""
