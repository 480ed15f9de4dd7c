"""Carries out what `_rules` decides, on one event loop.

A `Cell` is the runtime's side of one actor, and only its node's thread changes it. `signals` and
`links` record what has happened to a cell and wake it, but never run the actor's code. That is
left to `turns.step`, which the `Scheduler` or the actor's own task (`runner`) calls, and which
goes on to `exits` when the actor ends. So nothing recurses from one actor into the next.
"""
