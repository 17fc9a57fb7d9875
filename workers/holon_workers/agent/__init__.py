"""The agent worker: takes agents' input, calls models and commits each step."""
