"""Makes a change of several objects atomic under Ctrl-C."""

from __future__ import annotations

from typing import Any, Callable

import torch


def run_to_completion(commit: Callable[[], object]) -> None:
    """Calls `commit`. If it is interrupted, calls it again, and then re-raises the interrupt.

    So `commit` must be idempotent from any point: compute new values first, and only assign there.
    """
    grad_enabled = torch.is_grad_enabled()
    try:
        commit()
    except (KeyboardInterrupt, SystemExit):
        torch.set_grad_enabled(grad_enabled)  # the interrupt may have skipped a `no_grad`'s exit
        run_to_completion(commit)
        raise


def with_cleanup(action: Callable[[], Any], cleanup: Callable[[], object]) -> Any:
    """Like `try`/`finally`, but `cleanup` completes even under Ctrl-C. It must be idempotent."""
    try:
        result = action()
        cleanup()
    except BaseException:
        run_to_completion(cleanup)
        raise
    return result
