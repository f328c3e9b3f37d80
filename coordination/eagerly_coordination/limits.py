"""The coordinator's limits, which docs/coordination.md lists. A request that exceeds a limit is refused at once.

A *run* is one namespace of keys, locks, members and barriers, and an *agent* is a client of the coordinator.
"""

MAX_NAME_BYTES = 4096
MAX_VALUE_BYTES = 32 << 20
MAX_SWAP_BYTES = 48 << 20  # The total for both values of a compare-and-swap, which must fit in one message.
MAX_TRANSACTION_KEYS = 1000  # This applies to a transaction's expectations, and again to its writes.
MAX_TRANSACTION_BYTES = 48 << 20  # The total for a transaction's keys and values, which must fit in one message.
MAX_TTL_S = 1_000_000_000
MAX_ERROR_CHARACTERS = 1 << 20
MAX_HISTORY_DETAIL_CHARACTERS = 1000  # A longer reason is cut.
MAX_KEYS_PER_RUN = 5_000_000  # Each queued item counts as a key, here and in the next limit.
MAX_BYTES_PER_RUN = 8 << 30
MAX_ITEMS_PER_QUEUE = 1_000_000
MAX_QUEUES_PER_RUN = 10_000  # Only a queue that has items counts.
MAX_STEP = 1 << 62  # The highest step that `should_stop` accepts.
MAX_STACKS_BYTES = 1 << 20  # The text that `eagerly stack` shows.
MAX_STACK_FRAMES = 200  # For each thread.
MAX_TASKS_PER_RUN = 100_000
MAX_RUNS = 100_000
MAX_AGENTS = 100_000
MAX_READ_ONLY_AGENTS = 256
MAX_READ_ONLY_REQUESTS = 64  # In one message of a read-only agent.
MAX_WAITS_PER_AGENT = 10_000
MAX_REMEMBERED_REPLIES_PER_AGENT = 100_000  # Replies that are stored until the agent acknowledges them.
MAX_BACKUPS = 2  # That are being taken at the same time.
MAX_BACKUP_LAG_BYTES = 128 << 20  # Committed changes that wait to be sent to one backup.
MAX_DEFERRED_RECORDS = 100_000  # Records that are held in memory while storage is full.

# When a run exceeds one of these limits, the coordinator forgets the oldest item.
KEPT_FINISHED_BARRIERS = 10_000
KEPT_MISSED_ROUNDS = 200_000  # Pairs of a barrier and a task that has yet to learn that the barrier failed.
KEPT_DEPARTED_MEMBERS = 10_000
KEPT_DEATHS = 20
KEPT_HISTORY_ENTRIES = 1000  # Of joins and normal departures, and as many again of all other entries.
KEPT_EVENTS = 10_000  # Past changes from which a watch can resume, counted by `event_cost`.

# Limits on the events that wait for a slow watcher: unread in its agent, and unsent in the coordinator.
MAX_UNREAD_EVENTS = 50_000
MAX_UNSENT_EVENT_BYTES = 128 << 20

# The size at which a long reply, or a batch of messages, is split.
PART_BYTES = 1 << 20


def event_cost(size_bytes: int) -> int:
    """Return how many events an event of this size counts as, so that the limits on events also bound memory."""
    return 1 + size_bytes // 4096
