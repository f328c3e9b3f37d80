cimport cython

from eagerly_server.engine.jobs cimport Promise, settled


@cython.final
cdef class EffectOrder:
    cdef public object last


@cython.final
cdef class ValueScope:
    cdef readonly object definitions
    cdef readonly dict partitions, values, others
    cdef readonly EffectOrder order
    cdef public object call, location, frame_id
    cdef public tuple tokens, next_tokens

    cpdef tuple key(self, transfer)
    cpdef tuple take_tokens(self)
    cpdef look_up(self, number)
    cpdef bind(self, number, value)


@cython.final
cdef class ExecutionFrame:
    cdef readonly ValueScope scope
    cdef readonly list words
    cdef readonly object partition, on_exit
    cdef public Py_ssize_t position
