"""Calls to language models. No other package imports litellm."""

from holon_workers.agent.models.calls import Models

__all__ = ["Models"]
