"""The options of `OnProcess`, and large buffers on their way to and from a worker."""

import os
import pickle

import numpy
import pyarrow
import pytest

from exeunt import OnProcess, StartError
from exeunt._placement import codec
from tests.placement.cast import do, hold, wait
from tests.probe import Probe, Source, read_all


@pytest.mark.only("inline")
async def test_env_is_laid_over_the_hosts_and_cwd_is_its_folder(stage, monkeypatch, tmp_path):
    monkeypatch.setenv("KEPT", "kept")
    monkeypatch.setenv("REMOVED", "removed")
    (tmp_path / "ünï code").mkdir()
    monkeypatch.chdir(tmp_path)
    placement = OnProcess(env={"ADDED": "ä b", "REMOVED": None}, cwd="ünï code")
    monkeypatch.chdir("/")
    ref, _ = await stage.probe(placement=placement)
    seen = await do(ref, lambda _: [*map(os.getenv, ("KEPT", "REMOVED", "ADDED")), os.getcwd()])
    assert seen == ["kept", None, "ä b", str(tmp_path / "ünï code")]
    assert "ADDED" not in os.environ and "ä b" not in repr(placement) and hash(placement)


@pytest.mark.only("inline")
async def test_a_folder_that_is_missing_fails_that_start(stage, events, tmp_path):
    events.expect_panic(FileNotFoundError)
    with pytest.raises(StartError, match="No such file"):
        await stage.probe(placement=OnProcess(cwd=tmp_path / "missing"))


@pytest.mark.only("inline")
async def test_past_its_memory_limit_a_worker_gets_memory_error(stage):
    def allocate(size):
        try:
            return len(bytearray(size))
        except MemoryError:
            return None

    ref, _ = await stage.probe(placement=OnProcess(memory_limit=200 * 2**20))
    assert await do(ref, lambda _: [allocate(n * 2**20) for n in (300, 50)]) == [None, 50 * 2**20]


@pytest.mark.parametrize(
    "options",
    [
        {"env": ["A"]},
        {"env": {"A": 1}},
        {"env": {"A=": ""}},
        {"env": {"A": "\0"}},
        {"cwd": 1},
        {"memory_limit": 512},
        {"memory_limit": "1G"},
    ],
)
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError)):
        OnProcess(**options)


def frozen(array):
    array.flags.writeable = False
    return array


def test_large_buffers_are_not_copied_into_the_pickle():
    values = (numpy.ones(10**5), pyarrow.array(range(10**5)))
    assert all(len(codec.pack(value).data) < 1000 < codec.pack(value).size for value in values)
    assert codec.pack(numpy.ones(10)).buffers == []


@pytest.mark.only("process")
@pytest.mark.ray_too
async def test_they_arrive_whole_and_writable_where_they_were(stage):
    ref, _ = await stage.source(placement=stage.placement)
    relay, _ = await stage.probe()
    big = numpy.arange(2**20)
    arrays = [
        big,
        frozen(big.copy()),
        big[::2],
        numpy.asfortranarray(big.reshape(2**10, -1)),
        big[:9000],
        big[:9],
    ]
    others = [os.urandom(2**22), bytearray(os.urandom(2**17)), pyarrow.table({"n": big})]
    sent = (arrays, others)
    for back in (
        await do(ref, lambda _: sent),
        await wait(relay, lambda _: do(ref, lambda _: sent)),
    ):
        assert all(map(numpy.array_equal, back[0], arrays)) and back[1] == others
        assert [one.flags.writeable for one in back[0]] == [True, False, *[True] * 4]
        assert list(map(type, back[1])) == list(map(type, others))
    items, _ = await read_all(ref.stream(Source.count, 20, None, lambda n: numpy.full(10**5, n)))
    assert [item.mean() for item in items] == list(range(1, 21))


@pytest.mark.only("process")
@pytest.mark.ray_too
async def test_a_message_is_what_it_was_when_it_was_sent(stage):
    def keep_and_return(self):
        self.array = numpy.zeros(2**20)
        self.ctx.ref.tell(Probe.do, lambda self: self.array.fill(-1))
        return self.array

    ref, log = await stage.probe()
    await hold(ref, log)
    array, replies = numpy.zeros(2**19), []
    for number in range(8):
        array.fill(number)
        replies.append(do(ref, lambda _, sent=array: set(sent[:: 2**10])))
    result = do(ref, keep_and_return)
    log.open()
    assert [await reply for reply in replies] == [{number} for number in range(8)]
    assert not (await result).any()


@pytest.mark.only("inline")
async def test_they_count_toward_the_limit_on_a_message(stage):
    ref, _ = await stage.probe(placement=OnProcess(max_message_size=2**20))
    with pytest.raises(ValueError, match="max_message_size"):
        ref.tell(Probe.note, pickle.PickleBuffer(bytearray(2**20)))
