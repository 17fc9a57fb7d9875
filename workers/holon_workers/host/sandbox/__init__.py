"""The sandbox: `layout` works out an agent's `Bounds`, which commands and file tools both obey."""
