"""Recognises intact files in formats that eagerly cannot load, so that the error can say how to convert them.

A file is recognised by its name and by its first and last bytes. Nothing in it is unpacked, unpickled or run.
"""

import re
from typing import NamedTuple

from eagerly_core import errors
from eagerly_core.bundles.tables import TABLE_MAGIC
from eagerly_core.files import access
from eagerly_core.files.access import File

"""The last bytes of a LevelDB table, the container of TensorFlow's checkpoint indexes."""

_SAMPLE_BYTES = 4096
_MAX_LFS_POINTER_BYTES = 1024  # The limit in the Git LFS specification.
_WEB_PAGE = rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)"
_ZIP = rb"PK\x03\x04"

_CONVERT_TORCH = (
    "eagerly never unpickles, because that can run code. If you trust the file, convert it with "
    "safetensors.torch.save_file(torch.load(PATH, weights_only=True), 'model.safetensors')"
)
_CONVERT_NUMPY = "Read it with numpy.load, and pass the arrays to eagerly.save"
_CONVERT_KERAS = "Read it with Keras or h5py, and pass the arrays to eagerly.save"


class _Format(NamedTuple):
    """A file format, with the regular expressions that its files match. An empty expression matches every file."""

    description: str
    advice: str
    url: str = ""  # Searched for in the URL.
    start: bytes = b""  # Matched at the first byte.
    contains: bytes = b""  # Searched for in the first and last bytes, where a zip archive lists its files.


# The first match wins.
_FORMATS = [
    _Format(
        "a data file of a TensorFlow checkpoint",
        "Give the checkpoint's prefix, which is this path without '.data-...'. Its .index file must be beside it",
        url=r"\.data-[0-9]{5}-of-[0-9]{5}$",
    ),
    _Format("a PyTorch archive, as torch.save writes", _CONVERT_TORCH, start=_ZIP, contains=rb"/(data|constants)\.pkl"),
    _Format("a NumPy .npz archive", _CONVERT_NUMPY, start=_ZIP, contains=rb"\.npy"),
    _Format("a Keras archive", _CONVERT_KERAS, start=_ZIP, contains=rb"model\.weights\.h5"),
    _Format("a zip archive", "Unpack it, and give the checkpoint inside", start=_ZIP),
    _Format("a Python pickle, as older versions of torch.save wrote", _CONVERT_TORCH, start=rb"\x80[\x02-\x05][^\0]"),
    _Format("an HDF5 file", _CONVERT_KERAS, start=rb"\x89HDF\r\n\x1a\n"),
    _Format("a NumPy .npy file", _CONVERT_NUMPY, start=rb"\x93NUMPY"),
    _Format("a GGUF model", "Use the model's safetensors release, or read it with the gguf package", start=rb"GGUF"),
    _Format("a TensorFlow Lite model", "Give the SavedModel that it was converted from", start=rb".{4}TFL3"),
    _Format(
        "a compressed file or a tar archive",
        "Unpack it, and give the checkpoint inside",
        start=rb"\x1f\x8b\x08|BZh[1-9]|\xfd7zXZ\0|\x28\xb5\x2f\xfd|.{257}ustar",
    ),
    _Format(
        "an HTML or XML page",
        "A download may have returned a login or error page. Use the address of the raw file",
        start=_WEB_PAGE,
    ),
    _Format(
        "a TensorFlow checkpoint in the V1 format, or a renamed .index file",
        "Read a V1 checkpoint with tf.train.load_checkpoint, and pass the arrays to eagerly.save",
        url=r"(?<!\.index)$",
        contains=re.escape(TABLE_MAGIC) + rb"\Z",
    ),
    _Format("the graph of a TensorFlow SavedModel", "Give the folder that holds it", url=r"/saved_model\.pb(txt)?$"),
    _Format("a TensorFlow graph", "Give the prefix or the folder of the checkpoint", url=r"\.(meta|pb|pbtxt)$"),
    _Format("an ONNX model", "Read it with the onnx package, and pass the arrays to eagerly.save", url=r"\.onnx$"),
    _Format(
        "a MessagePack file, as Flax writes",
        "Read it with flax.serialization.msgpack_restore, and pass the arrays to eagerly.save",
        start=rb"[\x81-\x8f][\xa1-\xbf][ -~]|\xde..[\xa1-\xbf][ -~]",
    ),
    _Format(
        "a text file",
        "Give the file or the folder that holds the weights",
        # A JSON index and TensorFlow's `checkpoint` file are excluded, because they are meant to be text. If one cannot
        # be parsed, it is corrupt.
        url=r"(?<!\.json)(?<!/checkpoint)$",
        start=rb"(?=.*\n)[^\0-\x08\x0e-\x1f]+\Z",
    ),
]


def refuse_if_recognised(file: File) -> None:
    """Explain a file that has failed to parse, if it is in another known format.

    Raises:
        FailedPreconditionError: The format was recognised. The message names it and says what to do.
    """
    length = min(file.size, _SAMPLE_BYTES)
    head, tail = access.read(file, 0, length), access.read(file, file.size - length, length)
    if head[4:10] == b'\0\0\0\0{"':
        return  # This is safetensors, whose 8-byte length prefix can equal another format's magic number.
    for known in _FORMATS:
        if (
            re.search(known.url, file.url)
            and re.match(known.start, head, re.DOTALL)
            and re.search(known.contains, head + tail)
        ):
            raise errors.FailedPreconditionError(
                f"Cannot load {file.url}: it is {known.description}. {known.advice}."
            ) from None


def refuse_lfs_pointer(file: File) -> None:
    """Check that a file is not the placeholder that Git leaves when it is cloned without Git LFS.

    Raises:
        FailedPreconditionError: The file is such a placeholder.
    """
    if file.size < _MAX_LFS_POINTER_BYTES and access.read(file, 0, file.size).startswith(
        b"version https://git-lfs.github.com/spec/"
    ):
        raise errors.FailedPreconditionError(
            f"Cannot load {file.url}: it is a Git LFS pointer, and the real file has not been downloaded. "
            "Install Git LFS, and run `git lfs pull` in the repository."
        )


def is_web_page(file: File) -> bool:
    """Return whether the file is HTML or XML, which is how a web server presents a folder."""
    return re.match(_WEB_PAGE, access.read(file, 0, min(file.size, _SAMPLE_BYTES))) is not None
