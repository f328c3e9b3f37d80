"""The op table: what each op computes, and the dtype and shape of its result."""
