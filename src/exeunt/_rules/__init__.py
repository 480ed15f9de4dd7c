"""The decisions: small state machines with no I/O, no loop and no clock."""
