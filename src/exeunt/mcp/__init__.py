"""Hosts an MCP server with a session actor for each client: see docs/sessions.md."""

try:
    from exeunt.mcp._host import Host
except ImportError as _error:
    raise ImportError(
        "exeunt.mcp needs the extra 'mcp', which is version 2.4 of the MCP SDK. "
        'Install it, in a clone, with: pip install ".[mcp]"'
    ) from _error

__all__ = ["Host"]
