"""Writes a file so that a failure leaves the old one whole."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import uuid
from pathlib import Path
from typing import BinaryIO, Iterator


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Writes beside `path`, then renames. A link is followed, and the old permissions are kept."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if target.exists() and not os.access(target, os.W_OK):  # a rename would not notice
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:  # the user knows nothing of the draft
        raise OSError(error.errno, error.strerror or str(error), path) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
