cimport cython


@cython.final
cdef class Promise:
    cdef readonly object value
    cdef list jobs


@cython.final
cdef class ParkedOp:
    cdef object action, cost
    cdef list operands, followers
    cdef Py_ssize_t missing
    cdef tuple tokens
    cdef Promise result

    cdef drop_references(self)


cdef class Scheduler:
    cdef readonly object parked, ready, parked_cost
    cdef readonly bint holds_too_much
    cdef dict _held
    cdef object _held_bytes

    @cython.locals(job=ParkedOp, promise=Promise, awaited=list)
    cpdef run(self, action, list operands, cost, tuple tokens=*)

    @cython.locals(job=ParkedOp)
    cpdef bint run_next(self) except -1

    @cython.locals(job=ParkedOp)
    cpdef fulfil(self, Promise promise, value)

    @cython.locals(job=ParkedOp)
    cpdef after_all(self, callback)

    @cython.locals(job=ParkedOp)
    cpdef bint cancel(self, token, failure) except -1

    @cython.locals(job=ParkedOp)
    cpdef clear(self)

    cdef _count_held(self, list operands, int change)

    @cython.locals(earlier=ParkedOp)
    cdef _retire(self, ParkedOp job)


@cython.locals(position=Py_ssize_t, pending=list)
cdef list _settle_all(list operands)

cpdef settled(value)
