"""The limits on what one engine holds, and on how much it does in one step.

An engine runs the instructions of one *context*, which is one client's connection to the worker. An op is *parked*
while it waits for an operand. A step is *inline* if it runs on the I/O thread, which must not be held up.
"""

# Exceeding one of these ends the context. Flow control keeps our own client far below all but the first two.
MAX_VALUES = 20_000_000
MAX_PART_BYTES = 1 << 30  # The serialised size of all registered functions.
MAX_DEFINITIONS = 1_000_000
MAX_PARKED = 1_000_000
MAX_UNCLAIMED_TRANSFERS = 1_000_000
MAX_QUEUED_BYTES = 512 << 20
MAX_PEERS = 100_000

# The engine remembers this many cancelled tokens, and for each op this many sets of shapes that may run inline.
KEPT_CANCELLATIONS = 100_000
KEPT_CHEAP_SHAPES = 256

# There is memory pressure while parked ops hold more than MAX_HELD_BYTES in more than MIN_HELD_ARRAYS arrays. Arrays
# below SMALL_BYTES are not counted. Under memory pressure, the engine holds back further instructions.
MAX_HELD_BYTES = 128 << 20
MIN_HELD_ARRAYS = 4
SMALL_BYTES = 4096

# Updating a variable in place saves time only from this size on.
IN_PLACE_BYTES = 64 << 10

# A step ends, and a loop lets other work run, after STEP_S seconds. The clock is read at least once for every
# SLICE_WORDS words of instructions.
STEP_S = 0.002
SLICE_WORDS = 1024

# An inline step runs an op only if its operands and results have at most this many elements together.
INLINE_ELEMENTS = 1 << 15
INLINE_CUBIC_ELEMENTS = 1 << 10  # For matrix decompositions and transforms, which take longer for each element.
# An inline step decodes a batch, or copies a tensor to send it, only up to this size.
INLINE_BYTES = 256 << 10
