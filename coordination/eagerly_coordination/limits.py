"""Every limit of the coordinator. A request past one is refused at once; docs/coordination.md lists them."""

MAX_NAME_BYTES = 4096
MAX_VALUE_BYTES = 32 << 20
MAX_SWAP_BYTES = 48 << 20  # Both values of a compare-and-swap, which must fit in one message.
MAX_ERROR_CHARACTERS = 1 << 20
MAX_KEYS_PER_RUN = 5_000_000
MAX_BYTES_PER_RUN = 8 << 30
MAX_TASKS_PER_RUN = 100_000
MAX_RUNS = 100_000
MAX_AGENTS = 100_000
MAX_WAITS_PER_AGENT = 10_000
MAX_REMEMBERED_REPLIES_PER_AGENT = 100_000
MAX_DEFERRED_RECORDS = 100_000  # While storage is full.

# Past these, the oldest is forgotten.
KEPT_FINISHED_BARRIERS = 10_000
KEPT_MISSED_ROUNDS = 200_000
KEPT_DEPARTED_MEMBERS = 10_000
KEPT_DEATHS = 20
KEPT_EVENTS = 10_000

MAX_UNREAD_EVENTS = 50_000
MAX_UNSENT_EVENT_BYTES = 128 << 20

# The size at which a long reply, or a run of messages, is cut.
PART_BYTES = 1 << 20


def event_weight(size_bytes: int) -> int:
    """What an event counts as against the limits on events, so that those bound bytes too."""
    return 1 + size_bytes // 4096
