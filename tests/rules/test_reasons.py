import dataclasses
import pickle
import threading

import pytest

from exeunt import Failure, Kill, Killed, NoConnection, NoProc, Normal, Panic, Shutdown

CLEAN = [Normal(), Shutdown(), Shutdown("x")]
ABNORMAL = [Panic(ValueError("x")), Failure("x"), Kill(), Killed(), NoProc(), NoConnection()]


def test_only_normal_and_shutdown_are_clean():
    assert [reason for reason in CLEAN + ABNORMAL if reason.is_abnormal] == ABNORMAL


def test_reasons_are_distinct_frozen_values():
    reasons = CLEAN + ABNORMAL
    assert len(set(reasons)) == len(reasons)
    assert pickle.loads(pickle.dumps(reasons)) == reasons
    with pytest.raises(dataclasses.FrozenInstanceError):
        Shutdown("x").detail = "y"


def test_a_panic_compares_by_type_name_and_message_and_matches_on_its_error():
    assert Panic(ValueError("a")) == Panic(ValueError("a"))
    assert Panic(ValueError("b")) != Panic(ValueError("a")) != Panic(OSError("a"))
    match Panic(KeyError("k")):
        case Panic(KeyError() as error):
            matched = error.args
    assert matched == ("k",)


def test_a_panic_survives_an_error_that_cannot_be_printed_or_pickled():
    class Awkward(Exception):
        def __str__(self):
            raise RuntimeError

    panic = Panic(Awkward(threading.Lock()))
    copy = pickle.loads(pickle.dumps(panic))
    assert (copy, copy.error, copy.type_name) == (panic, None, "Awkward")
    assert "Awkward" in copy.traceback
