"""A team of agents that needs no API key. A slow drafter is stopped, and an editor takes over."""

import asyncio

from exeunt import System
from exeunt.swarm import Command, Swarm, Work


async def drafter(work: Work) -> str:
    for line in ("first line", "second line"):
        work.emit(f"{line}\n")
        await asyncio.sleep(60)  # as a call to a model would
    return f"A draft of: {work.task}"


def editor(work: Work) -> str:
    """A blocking function gets a thread."""
    return (work.previous_output or work.task).upper().strip()


async def main() -> None:
    agents = {"drafter": drafter, "editor": editor, "counter": Command(["wc", "-w"])}
    async with System() as system, Swarm(system, agents) as swarm:
        draft = await swarm.spawn("docs", "drafter", "a haiku")
        await swarm.spawn("docs", "counter", "count these words")
        await swarm.collect("docs", timeout=0.5)
        await swarm.handoff(draft.id, to="editor", note="It takes too long.")
        for task in await swarm.collect("docs"):
            print(f"{task.agent}: {task.status}: {task.result or task.output}".strip())


if __name__ == "__main__":
    asyncio.run(main())
