cimport cython


@cython.final
cdef class BoundOp:
    cdef readonly object op, attributes, kernel, overwrite, label
    cdef readonly Py_ssize_t min_operands, max_operands
    cdef Py_ssize_t _cheap_size
    cdef set _cheap_shapes

    cpdef call(self, list operands)
    cpdef compute(self, list operands)

    @cython.locals(size_product=Py_ssize_t, size=Py_ssize_t)
    cpdef bint is_small(self, list operands) except -1

    cpdef bint is_cheap(self, list operands) except -1


cdef Py_ssize_t _size_of(operand) except -1
