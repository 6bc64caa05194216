"""The names of a model's tensors, from its index or its header. No tensor is read."""

import json
from pathlib import Path

from tokenlane.errors import LoadError
from tokenlane.model import layout
from tokenlane.model.files import Folder, ReadAt, is_lfs_pointer, open_ranges

_MAX_HEADER_BYTES = 100 * 10**6  # The format's own limit.


def tensor_names(folder: Folder) -> tuple[str, list[str]] | None:
    """The file that lists the tensors, and their names. None if the folder has no such file."""
    for index in layout.WEIGHT_INDEXES:
        if not _is_present(folder.path / index):
            continue
        if isinstance(weight_map := folder.json(index).get("weight_map"), dict) and weight_map:
            return index, list(weight_map)
    if (path := folder.header_of(layout.WEIGHTS)) is None or not _is_present(path):
        return None
    with open_ranges(path) as read:
        header = safetensors_header(read, str(path))
    try:
        return layout.WEIGHTS, [name for name in json.loads(header[8:]) if name != "__metadata__"]
    except (ValueError, RecursionError) as error:
        raise _corrupt(str(path)) from error


def _is_present(path: Path) -> bool:
    """A clone without its large files has pointers in their place, and still has its configs."""
    if not path.is_file():
        return False
    with open_ranges(path) as read:
        return not is_lfs_pointer(read(0, 64))


def safetensors_header(read: ReadAt, origin: str) -> bytes:
    """The start of a safetensors file: a length, and that many bytes of JSON."""
    start = read(0, 9)
    size = int.from_bytes(start[:8], "little")
    if start[8:] != b"{" or not 2 <= size <= _MAX_HEADER_BYTES:
        raise _corrupt(origin)
    return start[:8] + read(8, size)


def _corrupt(origin: str) -> LoadError:
    return LoadError(f"{origin} has no valid safetensors header. Download it again.")
