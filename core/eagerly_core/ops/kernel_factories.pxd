from eagerly_core.ops cimport indexing
