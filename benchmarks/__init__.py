"""Benchmarks. `scripts/bench` runs them all and prints the table of docs/performance.md."""
