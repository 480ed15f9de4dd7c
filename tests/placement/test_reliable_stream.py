from hypothesis import given, settings
from hypothesis import strategies as st

from exeunt._placement.ray.reliable import ReliableStream

MOVES = ["send", "write", "again", "deliver", "lose"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(MOVES), st.booleans(), st.integers(0, 9)), min_size=30))
def test_frames_arrive_once_and_in_order_through_reordering_and_loss(moves):
    ends, sent, received, in_flight = (
        (ReliableStream(), ReliableStream()),
        ([], []),
        ([], []),
        ([], []),
    )
    for count, (move, side, pick) in enumerate(moves):
        if move == "send":
            ends[side].unsent.append(count)
            sent[side].append(count)
        elif move in ("write", "again"):
            in_flight[side].append(ends[side].write(again=move == "again"))
        elif in_flight[side]:
            packet = in_flight[side].pop(pick % len(in_flight[side]))
            if move == "deliver":
                received[side].extend(ends[not side].read(packet))
    for side in (0, 1, 0):
        received[side].extend(ends[not side].read(ends[side].write(again=True)))
    assert received == sent
    assert [end.write(again=True)[2] for end in ends] == [[], []]
