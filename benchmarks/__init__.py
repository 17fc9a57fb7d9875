"""Benchmarks. `scripts/bench` runs them all, and docs/performance.md describes them."""
