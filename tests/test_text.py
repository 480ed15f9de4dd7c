from exeunt._text import table


def test_a_very_long_cell_does_not_widen_every_row():
    assert table([("a", "b"), ("x" * 500, "y")]) == f"{'a':100}  b\n{'x' * 500}  y"
