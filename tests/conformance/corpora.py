"""Finds the recorded corpora, which live beside the checkout and not in it."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3] / "shared" / "conformance"


def corpus(name, root=ROOT):
    if not (root / name).is_dir():
        message = f"the recorded corpus ../shared/conformance/{name} is not there"
        if os.environ.get("EXEUNT_REQUIRE_CORPORA") == "1":
            pytest.fail(f"{message}, and EXEUNT_REQUIRE_CORPORA=1")
        pytest.skip(message)
    return root / name
