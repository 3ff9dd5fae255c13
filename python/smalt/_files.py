"""The one way to write a file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from smalt import _core


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """As `open(path, "wb")`, but `path` changes only if the block ends well, and then at once."""
    draft = _core.FileReplacement(os.fsencode(path))
    try:
        with open(draft.descriptor, "w+b", closefd=False) as file:
            yield file
        draft.commit()
    finally:
        draft.discard()


def check_replaceable(path: str | os.PathLike[str]) -> None:
    """Raises what `replacing` would, so that long work need not come first."""
    _core.FileReplacement(os.fsencode(path)).discard()
