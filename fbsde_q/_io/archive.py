"""Read the arrays of an `.npz` archive in no more memory than the archive itself takes."""

import io
import math
import zipfile

import numpy as np
from numpy.lib import format as npy


def arrays_of(body: bytes) -> dict[str, np.ndarray]:
    """Read every array, or raise `ValueError` before allocating for one that is not all there."""
    with zipfile.ZipFile(io.BytesIO(body)) as archive:
        members = archive.infolist()
        if any(x.compress_type != zipfile.ZIP_STORED for x in members):
            raise ValueError("An array is compressed.")
        if sum(max(x.file_size, x.compress_size) for x in members) > len(body):
            raise ValueError("The arrays overlap, or are cut short.")
        return {
            x.filename.removesuffix(".npy"): _array(archive.read(x), len(body)) for x in members
        }


def _array(member: bytes, most_entries: int) -> np.ndarray:
    if npy.read_magic(file := io.BytesIO(member)) != (1, 0):
        raise ValueError("An array has a header that no release writes.")
    shape, _, dtype = npy.read_array_header_1_0(file)
    if math.prod(shape) * dtype.itemsize != len(member) - file.tell():
        raise ValueError("An array does not have the size that its header claims.")
    # An empty array takes no bytes, but a sum over its empty axis would.
    if math.prod(max(k, 1) for k in shape) > most_entries:
        raise ValueError("An empty array is too long.")
    return npy.read_array(io.BytesIO(member), allow_pickle=False)
