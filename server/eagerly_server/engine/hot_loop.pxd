cimport cython

from eagerly_server.engine.definitions cimport BoundOp

cdef Py_ssize_t HEADER_WORDS

@cython.locals(
    words=list, values=dict, pure_ops=dict, definition=BoundOp, operands=list, is_inline=bint, code=cython.longlong,
    position=Py_ssize_t, start=Py_ssize_t, end=Py_ssize_t, pause=Py_ssize_t, count=Py_ssize_t, uncounted_ops=Py_ssize_t,
)
cpdef run_slice(interpreter, frame, events)

@cython.locals(operands=list, offset=Py_ssize_t)
cdef list _look_up(dict values, list words, Py_ssize_t first, Py_ssize_t count)
