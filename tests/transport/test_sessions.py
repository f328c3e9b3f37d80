"""Seeded property tests of the frame codec and the resumable session, which do no I/O."""

import random

import numpy as np
import pytest

from eagerly_core import errors
from eagerly_core.execution.sessions import ResumableSession
from eagerly_core.execution.transfers import Inbox, frames_for
from eagerly_core.transport import codec


class End:
    """A session with the framing of one connection at a time. `in_flight` holds the bytes on their way to it."""

    def __init__(self):
        self.delivered, self.expected = [], {}
        inbox = Inbox(lambda key, value: self.delivered.append((key[1], value)))
        self.session = ResumableSession(inbox, lambda frame, payload_size: inbox.take(frame.chunks, payload_size))

    def connect(self, other, is_direct):
        self.handler = self.session.resume(other.session.received, lambda: None)
        self.decoder, self.in_flight, self.is_direct = codec.FrameDecoder(2 << 20), bytearray(), is_direct

    def write(self, other):
        frame = self.handler.next_frame()
        if isinstance(frame, bytes):
            other.in_flight += codec.encode(frame)
        elif frame and self.is_direct:
            other.in_flight += codec.encode(frame.head, len(frame.payload)) + bytes(frame.payload)
        elif frame:
            other.in_flight += codec.encode(frame.joined())
        return frame is not None

    def read(self, count, into_place):
        target = self.decoder.payload_target if into_place else None
        data = self.in_flight[: count if target is None else min(count, len(target))]
        del self.in_flight[: len(data)]
        if target is None:
            self.decoder.feed(data)
        else:
            target[: len(data)] = data
            self.decoder.advance(len(data))
        while message := self.decoder.next_frame(self.handler.payload_buffer):
            self.handler.frame_received(*message)


@pytest.mark.parametrize("seed", range(25))
def test_every_tensor_arrives_once_however_connections_are_split_and_cut(seed):
    rng, ends = random.Random(seed), (End(), End())
    for step in range(300):
        local, remote = rng.sample(ends, 2)
        action = rng.random()
        if step == 0 or action < 0.05:
            is_direct = rng.random() < 0.7
            local.connect(remote, is_direct)
            remote.connect(local, is_direct)
        elif action < 0.2:
            size = rng.choice([0, 1, 100, 100, 100, 70_000, 300_000, 1 << 20, (2 << 20) + 3])
            remote.expected[step] = np.frombuffer(rng.randbytes(size), np.uint8)
            local.session.queue(frames_for((0, step), remote.expected[step]))
        elif action < 0.5:
            local.write(remote)
        else:
            local.read(rng.choice([1, 7, 100, 65_536, 900_000]), rng.random() < 0.5)

    for end in ends:
        end.session.request_acknowledgement()
    while ends[0].write(ends[1]) | ends[1].write(ends[0]) or any(end.in_flight for end in ends):
        for end in ends:
            end.read(1 << 30, True)

    for end in ends:
        assert sorted(number for number, _ in end.delivered) == sorted(end.expected)
        assert all(np.array_equal(value, end.expected[number]) for number, value in end.delivered)
        small = [number for number, value in end.delivered if value.size < 100_000]
        assert small == sorted(small)
        assert not end.session.has_unacknowledged_pieces


def test_a_session_cannot_resume_after_a_frame_that_it_never_sent():
    with pytest.raises(errors.InvalidArgumentError, match="cannot be resumed after frame 1"):
        End().session.resume(1, lambda: None)
