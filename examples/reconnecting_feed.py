"""A client with no reconnection code: it crashes, and its supervisor starts another.

exeunt run examples/reconnecting_feed.py:tree
"""

import asyncio
import itertools

from exeunt import Actor, Backoff, Job, Spec, Supervisor, run


class FlakyServer(Actor):
    """Sends three prices to each client, and hangs up."""

    async def on_start(self) -> None:
        self.prices = itertools.count(100)
        self.server = await self.ctx.enter(await asyncio.start_server(self._serve, "127.0.0.1"))

    def port(self) -> int:
        return int(self.server.sockets[0].getsockname()[1])

    def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.writelines(b"%d\n" % next(self.prices) for _ in range(3))
        writer.close()


class Feed(Actor):
    async def on_start(self) -> None:
        port = await self.ctx.system.address("server", FlakyServer).ask(FlakyServer.port)
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        self.ctx.on_release(writer.close)
        self.ctx.listen(reader, self._price, then=self._hung_up)

    def _price(self, line: bytes) -> None:
        print("price", int(line))
        if int(line) == 108:
            self.ctx.stop()

    def _hung_up(self, job: Job[None]) -> None:
        job.result()
        raise ConnectionError("the server hung up")


def tree() -> Spec[Supervisor]:
    feed = Feed.spec().options(restart="transient", significant=True, backoff=Backoff(0.1, 5))
    server = FlakyServer.spec().options(name="server")
    return Supervisor.spec(server, feed, auto_shutdown="any_significant")


if __name__ == "__main__":
    print("ended with", run(tree()))
