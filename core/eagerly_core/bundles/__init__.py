"""TensorFlow's checkpoint format, the tensor bundle, encoded and decoded without importing TensorFlow.

A bundle is a PREFIX.index file and data files named PREFIX.data-00000-of-00002 and so on. The index (`index.py`) is a
LevelDB table (`tables.py`) that locates each tensor. A data file holds numbers as they are in memory, and strings as
`strings.py` describes. Nothing here touches a file, and damaged input raises ValueError.
"""
