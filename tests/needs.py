"""What a test needs from outside the checkout. CI has it all, so there a lack is a failure."""

import os

import pytest


def lacking(message):
    if os.environ.get("EXEUNT_REQUIRE_CORPORA") == "1":
        pytest.fail(f"{message}, and EXEUNT_REQUIRE_CORPORA=1")
    pytest.skip(message)
