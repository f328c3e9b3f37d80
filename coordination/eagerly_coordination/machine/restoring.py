"""The *floor*, which keeps revisions, fencing numbers and incarnations rising when a coordinator starts from a backup.

A backup does not know which numbers were issued after it was taken, nor whether another copy of it has been restored
and has issued more. Only the clock knows that a restore comes later than all of those. So a restore sets the floor to
the time in microseconds since 1970. Every *run* (a namespace of keys, locks, members and barriers) then numbers from
the floor, including runs that the backup does not have. No run issues a million numbers in a second, so its numbers
stay behind the clock, and the next restore's floor is above them. They also stay exact in JSON until the year 2255.
"""

from eagerly_core.errors import FailedPreconditionError
from eagerly_core.text import timestamp

MAX_CLOCK_LAG_S = 60.0
"""How far the restoring machine's clock may be behind the time at which the backup was taken."""


def floor_after_restore(now: float, taken: float, highest_number: int) -> int:
    """Return the floor for a restore, or raise FailedPreconditionError if the clock is evidently wrong.

    Args:
        now: The current time, in seconds since 1970.
        taken: When the backup was taken, by the clock of its coordinator.
        highest_number: The highest revision or floor in the backup. No incarnation exceeds its run's revision.
    """
    floor = int(now * 1_000_000)
    if now < taken - MAX_CLOCK_LAG_S or floor <= highest_number:
        raise FailedPreconditionError(
            f"This backup was taken at {timestamp(taken)}, but this machine's clock says {timestamp(now)}. A restore "
            "takes its fencing numbers from the clock, so set the clock, and start the coordinator again."
        )
    return floor
