import pytest

from tests.needs import lacking


@pytest.mark.parametrize(
    ("required", "tool", "outcome"),
    [
        (None, True, pytest.skip),
        ("TOOLS", True, pytest.fail),
        ("TOOLS", False, pytest.skip),
        ("CORPORA", True, pytest.fail),
        ("CORPORA", False, pytest.fail),
    ],
)
def test_what_is_missing_is_skipped_unless_required(required, tool, outcome, monkeypatch):
    for name in ("TOOLS", "CORPORA"):
        monkeypatch.setenv(f"EXEUNT_REQUIRE_{name}", "1" if name == required else "")
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="not there") as caught:
        lacking("it is not there", tool=tool)
    assert caught.type is outcome.Exception
