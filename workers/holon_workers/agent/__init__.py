"""The agent worker: takes agents' input, calls models and commits each step.

`worker` hears the doorbell and gives each agent a `runner`, whose `_cycle` is the loop: read the
`lanes`, decide, append, perform the `effects`. Between commits its `activities` run: a model call
(`thinking`, from a `context`) or a tool's lookup (`recall`, `images`).
"""
