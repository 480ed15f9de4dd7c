"""Finds the recorded corpora, which live beside the checkout and not in it."""

from pathlib import Path

from tests.needs import lacking

ROOT = Path(__file__).resolve().parents[3] / "shared" / "conformance"


def corpus(name, root=ROOT):
    if not (root / name).is_dir():
        lacking(f"the recorded corpus ../shared/conformance/{name} is not there")
    return root / name
