cdef object _MIN_INTEGER, _MAX_INTEGER

cpdef checked_literal(value)
