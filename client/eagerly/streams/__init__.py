"""One ordered stream of instructions for each task, and the transfers between tasks.

A stream is *lost* when its task can never be reached through it again. These rules keep every wait finite:

1. Work that involves several tasks enters all of their streams in one atomic step. So the streams agree on the order,
   and every receive has its send.
2. The I/O thread flushes every stream periodically, and a thread that waits flushes them first. So nothing that is
   awaited stays unsent.
3. A stream that is lost fails its waiters, and tells every other task to fail its receives from that task.

Users' threads only append to streams and flush them. The I/O thread handles incoming frames and the loss of a stream.
"""
