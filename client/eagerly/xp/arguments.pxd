cpdef as_tensor(x)
cpdef integer(value, what)
cpdef tuple integers(values, what)
