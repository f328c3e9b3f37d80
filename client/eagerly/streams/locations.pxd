cimport cython

cdef dict _bases
cdef tuple _latest

@cython.locals(base=cython.longlong, offset=cython.longlong)
cpdef long long caller_location() except -1
