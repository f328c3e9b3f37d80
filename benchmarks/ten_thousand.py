"""Measure registration and barriers with 10,000 light clients, as defined in coordination.py.

eagerly's clients use only gRPC, because two sockets for each would exceed a typical limit on open files.
"""

from benchmarks.coordination import COMMANDS, PEERS, XLA, measure_members
from benchmarks.harness import GRPC, OURS, only
from benchmarks.report import faster, headline, megabytes, millis, row, within

NEAR_LINEAR = 1.5


def many_clients(size=10_000):
    small = measure_members(size // 10, only(COMMANDS, GRPC), rounds=7)
    # Run one system at a time, because the pings of 10,000 idle agents would slow the other systems.
    large = {name: measure_members(size, only(COMMANDS, name), rounds=3) for name in (GRPC, *PEERS)}
    large[OURS] = [{OURS: figures[GRPC]} for figures in large.pop(GRPC)]
    register_s, barrier_s, cpu, memory = (
        {name: large[name][index][name] for name in (OURS, *PEERS)} for index in range(len(small))
    )
    linear = [
        within(NEAR_LINEAR, at_size[OURS], 10 * at_tenth[GRPC], "linear")
        for at_size, at_tenth in zip((register_s, barrier_s, cpu, memory), small, strict=True)
    ]
    yield headline("10,000 register, light clients", register_s, millis, PEERS, faster(1, register_s, XLA), linear[0])
    yield headline("a barrier of 10,000, light clients", barrier_s, millis, PEERS, faster(1, barrier_s, XLA), linear[1])
    yield row("the server's CPU time for it", cpu, millis, linear[2])
    less_memory = within(1, memory[OURS], memory[XLA], "XLA's memory")
    yield row("the server's memory for 10,000", memory, megabytes, less_memory, linear[3])


TABLES = [many_clients]
