"""Work and resources that an actor owns. Each enters itself in the actor's `Cleanup`."""
