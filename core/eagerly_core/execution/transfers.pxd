cdef bytes _frame_with_data(frame_fields, chunk_fields, data)


cdef class Inbox:
    cdef object _on_delivery, _allocate, _key, _array, _missing_bytes

    cdef _take_chunk(self, chunk)
    cdef _memory_for(self, chunk, size_bytes)
    cdef bint _is_next_chunk(self, key, size_bytes) except -1
    cdef _advance(self, size_bytes)
