"""Explores every interleaving of the real `exeunt._rules`, in the world of Lifecycle.tla.

Each decision is made by those modules. What is here only carries signals between them, and does
the work of whichever phase they enter.
"""
