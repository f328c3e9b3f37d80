"""The path of one function call: trace, simplify, place, split by task, register, and then only call."""
