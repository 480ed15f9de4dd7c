"""An order is killed after its card has been charged. It resumes, and is not charged again."""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from exeunt import System
from exeunt.charts import Machine, Step
from exeunt.durable import Durable


async def charge(step: Step) -> str:
    print("charging", step.event.payload, flush=True)
    return "receipt-1"


async def send(effect: dict, key: str) -> None:
    print("sending", effect, "as", key, flush=True)


machine = Machine(
    Path(__file__).with_name("order.json").read_bytes(),
    services={"charge": charge},
    reducers={"keep_receipt": lambda step: {"receipt": step.event.payload}},
    actions={"notify": lambda step: {"shipped": step.context["receipt"]}},
)


async def work(url: str, crash: bool) -> None:
    async with System() as system, Durable(system, machine, url, on_effect=send) as durable:
        order = await durable.open("order-42")
        print("opened in", order.states, flush=True)
        await order.fire("PAY", 30, id="payment-1")  # the second time, this does nothing
        if crash:
            await order.wait_for("packing")
            print("killed in", order.states, flush=True)
            os.kill(os.getpid(), 9)
        await order.wait_for()
    print("ended in", order.states)


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(work(sys.argv[1], crash=True))
    else:
        with tempfile.TemporaryDirectory() as folder:
            url = f"sqlite:///{folder}/orders.db"
            subprocess.run([sys.executable, __file__, url])
            asyncio.run(work(url, crash=False))
