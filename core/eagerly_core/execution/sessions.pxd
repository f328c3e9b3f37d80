cimport cython


@cython.final
cdef class ResumableSession:
    cdef readonly object received, inbox
    cdef public long long _logged_bytes
    cdef long long _dropped_bytes, _unacknowledged_bytes
    cdef object _on_frame, _log_lock, _dropped
    cdef list _small, _pieces
    cdef dict _log

    cpdef queue(self, item)
    cpdef frame_at(self, number)
    cpdef bint receive(self, data, payload_size, sent) except -1

    @cython.locals(small=list, count=Py_ssize_t, size=Py_ssize_t)
    cdef _log_next_frame(self, number)


cpdef decode_or_raise_refusal(data)
cpdef decode(data)
cdef Py_ssize_t _size_of(frame) except -1
