cimport cython

from eagerly.runtime.handles cimport Handle, TensorMeta
from eagerly.streams cimport locations
from eagerly.streams.buffer cimport InstructionBuffer, RemoteRef
from eagerly_core.execution cimport programs

cdef object _find_plan, _current_scope, _open_tapes
cdef long long _DIGEST_MASK


cdef class TensorBase:
    cdef object __weakref__
    cdef public object _handle


@cython.final
cdef class Plan:
    cdef object _operation, _scope
    cdef list _signature
    cdef RemoteRef definition
    cdef object device
    cdef InstructionBuffer stream
    cdef TensorMeta meta
    cdef bint has_result, is_cancellable, is_direct, is_sync, needs_copies, needs_shape_fetch, reads_shared

    @cython.locals(position=Py_ssize_t)
    cdef bint applies_to(self, operation, scope, list operands) except -1


@cython.locals(tapes=tuple)
cpdef dispatch_tuple(operation, tuple inputs)

cpdef resolve(value, scope)

@cython.locals(tensor=TensorBase)
cdef _operand_of(value)

cdef _find_custom_device(operands)

@cython.locals(count=Py_ssize_t, position=Py_ssize_t, operands=list, digest=cython.longlong, plan=Plan)
cdef _issue(operation, tuple inputs, scope)

@cython.locals(count=Py_ssize_t, instruction=list, stream=InstructionBuffer, result=Handle, location=object)
cdef _append_instruction(Plan plan, list operands, long long tag)

@cython.locals(handle=Handle)
cdef _entry_for(operand)

@cython.locals(handle=Handle)
cdef _signature_of(operand)

cdef bint _is_scalar(value) noexcept

cdef _issue_with_extra_steps(operation, Plan plan, list operands, scope)
