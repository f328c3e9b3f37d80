"""Access to files on any file system that fsspec supports. fsspec is not imported until a file is used."""
