"""The ways in: the HTTP API, the CLI and the daemon."""
