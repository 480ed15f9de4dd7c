from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    """What one exploration found."""

    states: int
    violated: str | None = None
    counterexample: str = ""
