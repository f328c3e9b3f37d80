cimport cython

@cython.locals(entries=list, used=Py_ssize_t)
cpdef tuple join(tuple pattern, operands)

cpdef as_slice(start, length, step)
