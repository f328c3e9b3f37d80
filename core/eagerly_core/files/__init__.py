"""Files on any file system that fsspec knows. Nothing here imports fsspec until a file is used."""
