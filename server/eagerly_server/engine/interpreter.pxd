cimport cython

from eagerly_server.engine.definitions cimport BoundOp
from eagerly_server.engine.jobs cimport Promise, Scheduler
from eagerly_server.engine.scopes cimport EffectOrder, ExecutionFrame, ValueScope


cdef class Interpreter:
    cdef readonly object host, clock, rendezvous, paused_loops, bytes_sent, bytes_received, timeline
    cdef readonly Scheduler scheduler
    cdef readonly ValueScope scope
    cdef readonly list frames
    cdef readonly dict blocking_ops
    cdef public bint is_inline
    cdef public object running
    cdef public long long ops
    cdef object _task, _budget, _start_blocking_op, _new_definitions, _partition_bytes, _next_number
    cdef dict _cancelled, _built_in

    cpdef check_limits(self)
    cpdef release(self, ValueScope scope, number)

    @cython.locals(scope=ValueScope, scheduler=Scheduler, words=list, operands=list, values=list, definition=BoundOp)
    cpdef bint execute(self, ExecutionFrame frame, Py_ssize_t start, Py_ssize_t end) except -1

    cdef _issue(self, BoundOp definition, location, list operands, ValueScope scope)

    @cython.locals(types=list)
    cpdef _compute(self, BoundOp definition, location, list operands)

    cpdef _send(self, ValueScope scope, location, result, list operands)
    cpdef _deliver(self, peer, key, location, list operands)
    cpdef _receive(self, ValueScope scope, location, result, list operands)


cdef bint _are_variable_and_values(BoundOp definition, list operands) except -1
cdef _update_variable(definition, cell, list operands)
