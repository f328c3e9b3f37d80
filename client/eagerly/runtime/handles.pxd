cimport cython

from eagerly.streams.buffer cimport InstructionBuffer, RemoteRef


@cython.final
cdef class TensorMeta:
    cdef readonly object spec, device
    cdef readonly bint is_resource, is_shared


@cython.final
cdef class Handle(RemoteRef):
    cdef public TensorMeta meta
    cdef readonly InstructionBuffer stream
    cdef public dict mirrors

    cdef initialise(self, TensorMeta meta, InstructionBuffer stream)
