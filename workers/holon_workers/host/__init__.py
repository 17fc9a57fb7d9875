"""The host worker: commands and files on the machine where an agent lives."""
