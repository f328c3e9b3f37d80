cimport cython

cdef Py_ssize_t _MIN_SLICE_INTEGER


@cython.final
cdef class Index:
    cdef list _items
    cdef readonly tuple pattern
    cdef readonly list operands
    cdef readonly bint is_advanced, is_element, is_empty

    cdef _add_integer(self, position)
    cdef _add_range(self, Py_ssize_t start, Py_ssize_t length, Py_ssize_t step)

    @cython.locals(start=Py_ssize_t, stop=Py_ssize_t, step=Py_ssize_t, span=Py_ssize_t, length=Py_ssize_t,
                   low=Py_ssize_t, high=Py_ssize_t)
    cdef _add_slice(self, slice entry, Py_ssize_t axis, axis_length)

    cdef _add_advanced(self, entry)


@cython.locals(
    index=Index, entries=list, axes=Py_ssize_t, integers=Py_ssize_t, ellipses=Py_ssize_t, position=Py_ssize_t,
    axis=Py_ssize_t,
)
cpdef Index normalise(key, tuple shape)

@cython.locals(axis=Py_ssize_t)
cdef Py_ssize_t _add_whole_axes(Index index, tuple shape, Py_ssize_t first, Py_ssize_t end) except -1

@cython.locals(index=Index)
cpdef Index compose(Index outer, Index inner)

cdef _parse_entry(entry)
cdef Py_ssize_t _count_axes(entry) except -1
@cython.locals(integer=Py_ssize_t)
cdef Py_ssize_t _slice_integer(value, entry) except? -1
cdef _checked_position(position, Py_ssize_t axis, length)
