"""Machines for the tests."""

from tests.charts.making import build, chart, say

COUNTER = chart(a={"on": {"ADD": {"actions": "inc"}, "SAY": {"actions": [say("x"), say("y")]}}})


def orders(charge):
    """Its instance is in format-1.db, so what it does must not change."""
    packer = build(
        chart(
            packing={"after": {"3600000": "packed"}, "on": {"BOX": {"actions": "inc"}}}, packed={}
        )
    )
    box = {"type": "sendTo", "params": {"to": "packer", "event": "BOX"}}
    steps = {
        "charging": {"invoke": {"src": "charge", "onDone": {"target": "paid", "actions": "inc"}}},
        "paid": {
            "entry": say({"email": "receipt"}),
            "invoke": {"id": "packer", "src": "packer"},
            "on": {"BOX": {"actions": box}},
        },
        "back": {"type": "history"},
    }
    config = chart(
        new={"on": {"PAY": "open"}},
        open={"initial": "charging", "states": steps, "on": {"HOLD": "held"}},
        held={"on": {"RESUME": "open.back"}},
    )
    return build(config, services={"charge": charge}, children={"packer": packer})
