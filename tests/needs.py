"""What a test needs from outside the checkout. Where CI has it, a lack is a failure."""

import os

import pytest


def lacking(message, *, tool=True):
    """A tool is what any machine can install, unlike a corpus that is not ours to commit."""
    for variable in ("EXEUNT_REQUIRE_CORPORA", *["EXEUNT_REQUIRE_TOOLS"] * tool):
        if os.environ.get(variable) == "1":
            pytest.fail(f"{message}, and {variable}=1")
    pytest.skip(message)
