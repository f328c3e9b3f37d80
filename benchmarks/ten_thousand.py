"""Measure registration and barriers with 10,000 light clients, as defined in coordination.py.

eagerly's clients use only gRPC, because two sockets for each would exceed a typical limit on open files.
"""

from benchmarks.coordination import COMMANDS, PEERS, measure_members
from benchmarks.harness import GRPC, only
from benchmarks.report import megabytes, millis, row, within

NEAR_LINEAR = 1.5
FORMATTERS = {
    "10,000 register, light clients": millis,
    "a barrier of 10,000, light clients": millis,
    "the server's CPU time for it": millis,
    "the server's memory for 10,000": megabytes,
}


def many_clients(size=10_000):
    small = measure_members(size // 10, only(COMMANDS, GRPC), rounds=7)
    # Run one system at a time, because the pings of 10,000 idle agents would slow the other systems.
    large = {name: measure_members(size, only(COMMANDS, name), rounds=3) for name in (GRPC, *PEERS)}
    for index, (work, formatter) in enumerate(FORMATTERS.items()):
        figures = {name: results[index][name] for name, results in large.items()}
        yield row(work, figures, formatter, within(NEAR_LINEAR, figures[GRPC], 10 * small[index][GRPC], "linear"))


TABLES = [many_clients]
