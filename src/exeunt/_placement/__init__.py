"""Ways to start a node somewhere else. Every node runs the same runtime."""
