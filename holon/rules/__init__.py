"""The transitions. Start at `decide`, which is one whole step of an agent."""
