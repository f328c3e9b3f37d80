cimport cython


@cython.final
cdef class FrameDecoder:
    cdef public long long max_frame_bytes
    cdef readonly object payload_target
    cdef bytearray _buffer
    cdef tuple _awaiting_payload

    cpdef advance(self, count)

    @cython.locals(buffer=bytearray)
    cpdef next_frame(self, allocate)
