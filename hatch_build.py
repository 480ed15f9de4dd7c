"""Compiles the kernel as the package is built. If that cannot be done, the Python is used."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

RUNTIME = Path("exeunt", "_runtime")
SETUP = """\
import sys
from Cython.Build import cythonize
from setuptools import Extension, setup

flags = [] if sys.platform == "win32" else ["-O2", "-g0"]
sources = ["exeunt/_runtime/kernel.py"]
kernel = Extension("exeunt._runtime.kernel", sources, extra_compile_args=flags)
setup(name="exeunt", packages=[], ext_modules=cythonize(kernel))
"""


class CompileKernel(BuildHookInterface):
    """`EXEUNT_KERNEL=interpreted` skips it, and with `compiled` a failure is an error."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        wanted = os.environ.get("EXEUNT_KERNEL") or "auto"
        if wanted not in ("auto", "compiled", "interpreted"):
            raise ValueError(f"EXEUNT_KERNEL={wanted!r} is unknown. Use compiled or interpreted.")
        source = Path(self.root, "src", RUNTIME)
        name = f"kernel{sysconfig.get_config_var('EXT_SUFFIX')}"
        if version == "editable":
            (source / name).unlink(missing_ok=True)  # a stale one would hide kernel.py
        self._folder = tempfile.TemporaryDirectory()
        # Importing a compiled kernel would turn a free-threaded build's GIL back on.
        can_load = sys.implementation.name == "cpython"
        can_load &= not sysconfig.get_config_var("Py_GIL_DISABLED")
        if wanted == "interpreted" or (wanted == "auto" and not can_load):
            return
        failure = self._compile(source) if can_load else "This Python cannot use it."
        built = Path(self._folder.name, RUNTIME, name)
        if failure is not None and wanted == "compiled":
            raise RuntimeError(f"The kernel could not be compiled:\n{failure}")
        if failure is not None:
            self.app.display_warning(f"The kernel will be interpreted, and slower:\n{failure}")
        elif version == "editable":
            shutil.copy(built, source)
        else:
            build_data.update(pure_python=False, infer_tag=True)
            build_data["force_include"][str(built)] = (RUNTIME / name).as_posix()

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()

    def _compile(self, source: Path) -> str | None:
        """Returns the output, if it fails."""
        folder = Path(self._folder.name)
        (folder / RUNTIME).mkdir(parents=True)
        for package in (RUNTIME, RUNTIME.parent):
            (folder / package / "__init__.py").touch()
        for name in ("kernel.py", "kernel.pxd"):
            shutil.copy(source / name, folder / RUNTIME)
        command = [sys.executable, "-c", SETUP, "-q", "build_ext", "--inplace"]
        ran = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        return ran.stdout + ran.stderr if ran.returncode else None
