"""A cache of fixed-size blocks of files, for stores where each request is slow.

fsspec's block caches are not used, because each belongs to one open file. They have no common size limit, do not merge
concurrent fetches of one block, and never notice that a file has changed.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from eagerly_core.errors import InternalError, OutOfRangeError

Fetcher = Callable[[str, int, int], bytes]
"""Reads a range, given a URL, an offset and a length. It returns fewer bytes only at the end of the file."""

MAX_SIGNATURES = 10_000


@dataclass(eq=False)
class _Block:
    """One cached block. `data` is None until it has been fetched, and the fetching thread holds `fetch_lock`."""

    created_at: float
    data: bytes | None = None
    fetch_lock: threading.Lock = field(default_factory=threading.Lock)


class BlockCache:
    """A thread-safe cache of file blocks, which evicts the least recently used block when it is full.

    `_lock` guards the table of blocks, the signatures and the timer, and is never held during a fetch. Each block has
    its own lock, so threads that want the same block share one fetch. A timer thread drops expired blocks.

    Args:
        fetch: Reads a range of a file from its store.
        block_bytes: The size of a block. 0 turns caching off.
        capacity_bytes: The limit on the total size of the blocks. A larger read bypasses the cache.
        max_age_s: When a block is older than this, all blocks of its file are dropped. 0 means no limit.
        clock: Returns the time in seconds.
    """

    def __init__(
        self,
        fetch: Fetcher,
        block_bytes: int,
        capacity_bytes: int,
        max_age_s: float = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._fetch = fetch
        self._block_bytes = block_bytes
        self._capacity_bytes = capacity_bytes
        self._max_age_s = max_age_s
        self._clock = clock
        self._lock = threading.RLock()
        self._blocks = OrderedDict[tuple[str, int], _Block]()  # By URL and offset, least recently used first.
        self._signatures: dict[str, str] = {}  # By URL, least recently validated first. See `validate`.
        self._sweep_timer: threading.Timer | None = None

    @property
    def size_bytes(self) -> int:
        """The total size of the cached blocks."""
        with self._lock:
            return sum(len(block.data or b"") for block in self._blocks.values())

    def read(self, url: str, offset: int, length: int) -> bytes:
        """Return a range of a file, fetching the blocks that are missing. The end of the file may cut the range short.

        Raises:
            OutOfRangeError: The offset is at or past the end of the file.
            InternalError: The file ends before a block that was read earlier, so it has changed.
        """
        if not length:
            return b""
        if not self._block_bytes or length > self._capacity_bytes:
            return self._fetch(url, offset, length)
        pieces = []
        for start in range(offset - offset % self._block_bytes, offset + length, self._block_bytes):
            data = self._block(url, start)
            if offset >= start + len(data):
                raise OutOfRangeError(f"{url} ends at byte {start + len(data):,}, before the offset {offset:,}")
            pieces.append(memoryview(data)[max(offset - start, 0) : offset + length - start])
            if len(data) < self._block_bytes:
                break
        return b"".join(pieces)

    def validate(self, url: str, signature: str) -> bool:
        """Record a file's signature, a string that changes with its content, and drop its blocks if that has changed.

        Returns:
            False if a different signature was recorded before, and otherwise True.
        """
        with self._lock:
            is_same = self._signatures.pop(url, signature) == signature
            if not is_same:
                self.remove(url)
            self._signatures[url] = signature
            if len(self._signatures) > MAX_SIGNATURES:
                self.remove(next(iter(self._signatures)))
            return is_same

    def remove(self, url: str) -> None:
        """Drop a file's blocks and its signature."""
        with self._lock:
            self._signatures.pop(url, None)
            self._drop_blocks(url)

    def flush(self) -> None:
        """Drop the blocks of all files."""
        with self._lock:
            self._blocks.clear()

    def _block(self, url: str, start: int) -> bytes:
        """Return the data of the block at the offset `start`, fetching it unless another thread has done so."""
        key = url, start
        with self._lock:
            if key in self._blocks and self._is_stale(self._blocks[key]):
                self._drop_blocks(url)
            block = self._blocks.setdefault(key, _Block(self._clock()))
            self._blocks.move_to_end(key)
            while len(self._blocks) > max(self._capacity_bytes // self._block_bytes, 1):
                self._blocks.popitem(last=False)
            self._schedule_sweep()
        with block.fetch_lock:  # If one thread's fetch fails, the next thread tries again.
            if block.data is None:
                data = self._fetch(url, start, self._block_bytes)
                if len(data) < self._block_bytes:
                    self._check_is_last(url, start)
                block.data = data
            return block.data

    def _check_is_last(self, url: str, start: int) -> None:
        """Raise if a later block of the file is cached, because only a file's last block can be short."""
        with self._lock:
            if any(
                block_url == url and block_start > start and block.data
                for (block_url, block_start), block in self._blocks.items()
            ):
                self._drop_blocks(url)
                raise InternalError(f"{url} ended near byte {start:,}, though later bytes were read. Read it again")

    def _drop_blocks(self, url: str) -> None:
        for key in [key for key in self._blocks if key[0] == url]:
            del self._blocks[key]

    def _is_stale(self, block: _Block) -> bool:
        return 0 < self._max_age_s < self._clock() - block.created_at

    def _schedule_sweep(self) -> None:
        """Start the timer that drops expired blocks, if it is needed and not running. The caller holds `_lock`."""
        if self._max_age_s and self._blocks and self._sweep_timer is None:
            self._sweep_timer = threading.Timer(min(self._max_age_s / 4, 1.0), self._sweep)
            self._sweep_timer.daemon = True
            self._sweep_timer.start()

    def _sweep(self) -> None:
        """Drop the blocks of every file that has an expired block. Runs on the timer's thread."""
        with self._lock:
            for url in {url for (url, _), block in self._blocks.items() if self._is_stale(block)}:
                self._drop_blocks(url)
            self._sweep_timer = None
            self._schedule_sweep()
