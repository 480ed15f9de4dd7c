import copy
import pickle
import subprocess
import sys

import pytest

import exeunt
import exeunt.events
import exeunt.testing


def test_importing_it_loads_no_third_party_package():
    code = (
        "import sys; before = set(sys.modules); import exeunt, exeunt.events, exeunt.testing;"
        "print({m.split('.')[0] for m in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{'exeunt'}\n"


@pytest.mark.parametrize("module", [exeunt, exeunt.events, exeunt.testing])
def test_every_public_name_is_listed_and_documented(module):
    public = {name for name in vars(module) if name[0].isalpha()} - {"events", "testing", "ray"}
    assert public == set(module.__all__)
    assert all(getattr(module, name).__doc__ for name in public)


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
