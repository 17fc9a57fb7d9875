"""The transitions. A worker calls `admission.admit` for each input, `turns` for what its model
call or lookups brought, and then `turns.advance`, which moves the agent on until it needs the
world again. `turns.wanted` says what the worker has to do then.
"""
