"""An actor's start, signals, links, names and exit.

`signals` and `links` record what has happened to a cell and wake it, but never run the actor's
code. That is left to the cell's next step, in which the kernel calls `turns.advance`, and that goes
on to `exits` when the actor ends. So an exit never recurses from one actor into the next.
"""
