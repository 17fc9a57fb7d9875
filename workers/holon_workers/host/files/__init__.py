"""The file tools. Only `disk` and `reading` touch the disk; the rest is pure."""
