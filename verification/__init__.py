"""Checks of the lifecycle's races. See docs/verification.md."""
