"""python tests/smoke.py compiled|interpreted: an installed Exeunt runs, with that kernel."""

import asyncio
import subprocess
import sys
import sysconfig

from exeunt import Actor, Killed, OnThread, System


class Echo(Actor):
    async def echo(self, value):
        await asyncio.sleep(0)
        return value


async def main():
    async with System() as system:
        for placement in (None, OnThread()):
            echo = await system.spawn(Echo.spec().options(placement=placement))
            assert [await echo.ask(Echo.echo, n) for n in range(3)] == [0, 1, 2]
            assert await echo.kill() == Killed()


if __name__ == "__main__":
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert not sys._is_gil_enabled()
    asyncio.run(main())
    version = subprocess.check_output([sys.executable, "-m", "exeunt", "--version"], text=True)
    assert f"({sys.argv[1]} kernel)" in version, version
