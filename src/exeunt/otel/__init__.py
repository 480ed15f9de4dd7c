"""OpenTelemetry spans and metrics for a system: see docs/inspecting.md."""

try:
    from exeunt.otel._host import instrument
except ImportError as _error:
    _ADVICE = 'Install it, in a clone, with: pip install ".[otel]"'
    raise ImportError(f"exeunt.otel needs the extra 'otel'. {_ADVICE}") from _error

__all__ = ["instrument"]
