cimport cython

from eagerly.runtime cimport dispatch as dispatching
from eagerly.runtime.dispatch cimport TensorBase
from eagerly.tensors cimport indices
from eagerly.tensors.indices cimport Index

@cython.locals(tensor=TensorBase)
cpdef apply(op, tuple inputs)

cpdef select(tensor, Index index)

cdef _meta_of(tensor)
cdef _shape_of(tensor)
cdef bint _is_array_like(value) except -1
