"""The file tools. `direct`, `disk`, `reading` and `redo` touch the disk; the rest is pure."""
