cimport cython

cdef bint _IS_COMPILED


cdef class InstructionBuffer:
    cdef readonly list entries
    cdef public object issued_cost
    cdef public Py_ssize_t flush_at
    cdef public bint is_busy, has_unsynced_work
    cdef object _lock


cdef class RemoteRef:
    cdef object __weakref__
    cdef readonly object id
    cdef list _entries
    cdef object _release

    cdef _allocate(self, InstructionBuffer buffer)


@cython.locals(count=Py_ssize_t, word_count=Py_ssize_t, words=cython.longlong[::1], literals=list, known=dict)
cdef tuple _fill_batch(batch, list entries)
