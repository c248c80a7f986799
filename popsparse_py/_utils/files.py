"""Atomic file writes: a failure leaves the old file whole."""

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
        if target.exists() and not os.access(target, os.W_OK):  # a rename ignores permissions
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:  # name the user's path, not the temporary one
        raise OSError(error.errno, error.strerror or str(error), path) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
