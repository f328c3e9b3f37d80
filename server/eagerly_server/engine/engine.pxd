cimport cython

from eagerly_server.engine.hot_loop cimport run_slice
from eagerly_server.engine.interpreter cimport Interpreter
from eagerly_server.engine.jobs cimport Scheduler
from eagerly_server.engine.scopes cimport ExecutionFrame, ValueScope


cdef class Engine:
    cdef readonly object inbox, started_bytes
    cdef Interpreter _interpreter
    cdef object _observe_batch_seconds, _batches, _issued, _reported, _current, _in_own_context

    @cython.locals(interpreter=Interpreter, scheduler=Scheduler, frames=list)
    cpdef _work(self)

    cdef bint _take(self, event) except -1

    @cython.locals(interpreter=Interpreter, scope=ValueScope)
    cdef _run(self, ExecutionFrame frame)

    @cython.locals(interpreter=Interpreter)
    cdef bint _begin_batch(self) except -1
