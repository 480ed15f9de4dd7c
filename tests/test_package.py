import copy
import importlib
import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import exeunt
from tests import api


def test_importing_it_loads_no_third_party_package():
    light = "exeunt.testing, exeunt.durable, exeunt.chart_actor, exeunt.sessions, exeunt.swarm"
    code = (
        f"import sys; before = set(sys.modules); import exeunt, {light};"
        "print({m.split('.')[0] for m in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{'exeunt'}\n"


@pytest.mark.parametrize("name", api.MODULES)
def test_every_public_name_is_listed_and_documented(name):
    module = importlib.import_module(name)
    ours = {key for key, value in vars(module).items() if key[0].isalpha() and api.ours(value)}
    is_package = hasattr(module, "__path__")  # a plain module also has what it imports
    assert ours == set(module.__all__) or (not is_package and ours > set(module.__all__))
    assert all(getattr(module, key).__doc__ for key in module.__all__)


def test_every_public_module_is_known():
    found = {f"exeunt.{m.name}" for m in pkgutil.iter_modules(exeunt.__path__) if m.name[0] != "_"}
    assert found == set(api.MODULES[1:])


def test_names_and_signatures_are_as_promised():
    """A line may be added to api.txt, or gain an optional parameter. None may go."""
    assert api.signatures() == Path(__file__).with_name("api.txt").read_text().splitlines()


def test_the_reference_is_current():
    written = (api.ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert api.reference() == written, "Run `make api`."


@pytest.mark.parametrize(
    "error",
    [
        exeunt.ActorStopped("text", reason=exeunt.Killed(), may_have_run=True),
        exeunt.AskTimeout("text", may_have_run=True),
        exeunt.StartError("text", reason=exeunt.Failure(1)),
        exeunt.ChildError("text", kind="running"),
    ],
)
def test_errors_can_be_copied_and_pickled(error):
    for twin in (copy.copy(error), pickle.loads(pickle.dumps(error))):
        assert (type(twin), str(twin), vars(twin)) == (type(error), "text", vars(error))
