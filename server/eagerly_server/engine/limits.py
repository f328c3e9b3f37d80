"""What one context may hold on a worker. Our own client's credit keeps it far below all but the first two."""

MAX_VALUES = 20_000_000
MAX_PART_BYTES = 1 << 30
MAX_DEFINITIONS = 1_000_000
MAX_PARKED = 1_000_000
MAX_UNCLAIMED_TRANSFERS = 1_000_000
MAX_QUEUED_BYTES = 512 << 20
MAX_PEERS = 100_000
KEPT_CANCELLATIONS = 100_000

# The engine stops running ahead of parked ops while they hold more than this, in more than so many large arrays.
MAX_HELD_BYTES = 128 << 20
MIN_HELD_ARRAYS = 4
SMALL_BYTES = 4096
