"""The checker itself must not be able to pass by accident. `make verify` runs the checks."""

import shutil

import pytest

from tests.needs import lacking
from verification import faults, tlc
from verification.rules import loading, properties

VIOLATED = "Error: Invariant KillIsFinal is violated.\n9 distinct states found"


def test_a_counterexample_needs_both_the_exit_code_and_the_name():
    assert tlc.read(12, VIOLATED, ["KillIsFinal"]).violated == "KillIsFinal"
    for status, asked in [(0, "KillIsFinal"), (150, "KillIsFinal"), (12, "OneReason")]:
        with pytest.raises(RuntimeError, match="TLC failed"):
            tlc.read(status, VIOLATED, [asked])


def test_a_parse_error_cannot_pass_for_a_counterexample(monkeypatch, tmp_path):
    if not shutil.which("java"):
        lacking("Java, which TLC needs, is not installed")
    broken = tmp_path / tlc.MODEL.name
    broken.write_text(tlc.MODEL.read_text().replace("Leave(r) ==", "Leave(r) ="))
    monkeypatch.setattr(tlc, "MODEL", broken)
    name, bound = faults.IN_THE_MODEL["force_spares_on_stop"]
    with pytest.raises(RuntimeError, match="TLC failed"):
        tlc.check(bound, "force_spares_on_stop", name)


def test_a_fault_whose_text_has_left_the_rules_is_an_error():
    with pytest.raises(LookupError):
        loading.load(("no such text", ""))


def test_both_checks_have_the_same_properties_and_a_fault_for_each():
    modelled = {*tlc.INVARIANTS, *tlc.OF_STEPS, *tlc.LIVENESS}
    tables = (table for name, table in vars(properties).items() if name[:3] in ("OF_", "AT_"))
    assert {name for table in tables for name in table} == modelled
    for planted in (faults.IN_THE_MODEL, faults.IN_THE_RULES):
        assert {fault[0] for fault in planted.values()} == modelled
