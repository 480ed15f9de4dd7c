"""A shop whose two web workers share its carts: python examples/shop.py [PORT]

    curl -X POST 'localhost:8000/carts/ada?item=tea&price=3.50' -H 'Idempotency-Key: 1'
    curl localhost:8000/carts/ada

It needs fastapi and uvicorn. STORE may name another store than sqlite:///shop.db.
"""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import FastAPI, Header, HTTPException, Request

from exeunt import System, raises
from exeunt.entities import Entities, Entity

LIMIT = Decimal(100)


@dataclass
class Cart:
    items: list[str] = field(default_factory=list)
    total: Decimal = Decimal(0)


class OverLimit(Exception):
    pass


class Shopper(Entity[Cart]):
    @raises(OverLimit)
    def add(self, item: str, price: Decimal) -> Cart:
        self.state.items.append(item)
        self.state.total += price
        if self.state.total > LIMIT:
            raise OverLimit(f"A cart may hold up to {LIMIT}.")  # which undoes both changes
        self.remind("abandoned", timedelta(days=7), Shopper.empty)
        return self.state

    def empty(self) -> None:
        self.state = Cart()


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    url = os.environ.get("STORE", "sqlite:///shop.db")
    async with System() as system, Entities(system, Shopper.spec(), url) as shoppers:
        yield {"shoppers": shoppers}


app = FastAPI(lifespan=lifespan)


@app.post("/carts/{user}")
async def add(
    request: Request,
    user: str,
    item: str,
    price: Decimal,
    idempotency_key: Annotated[str | None, Header()] = None,
) -> dict[str, Any]:
    try:
        shopper = request.state.shoppers.get(user)
        if idempotency_key is not None:
            shopper = shopper.with_key(idempotency_key)
        return {"cart": await shopper.ask(Shopper.add, item, price), "worker": os.getpid()}
    except (OverLimit, ValueError) as error:  # the second is for a bad id or key
        raise HTTPException(400, str(error)) from None


@app.get("/carts/{user}")
async def read(request: Request, user: str) -> Cart:
    try:
        return await request.state.shoppers.peek(user) or Cart()
    except ValueError as error:
        raise HTTPException(400, str(error)) from None


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 8000
    uvicorn.run("shop:app", port=port, workers=2, app_dir=str(Path(__file__).parent))
