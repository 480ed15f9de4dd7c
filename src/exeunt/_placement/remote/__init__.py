"""The protocol between a host and its worker, whichever transport carries it."""
