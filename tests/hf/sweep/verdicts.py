"""Judges our attention in one model against eager attention."""

import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import popsparse_py as ps
from popsparse_py import patterns as P

from .catalogue import LEFT_OUT
from .inputs import inputs_for, left_padded
from .models import build
from .outputs import distance, run

TOLERANCE = 1e-4
VISIBLE = 10 * TOLERANCE
WINDOWS = P.band(1, 1), P.band(0, 0)
# An architecture takes the last that any of its model types has. So it is "warned" if the window
# changes none of them, "unused" if it raises as no layer can take one, but "right" if only a
# tower does either.
VERDICTS = "unbuilt", "warned", "unused", "right", "refused", "silent", "crashed", "wrong"


class Result(NamedTuple):
    verdict: str
    message: str = ""


def judge(model_type):
    if model_type in LEFT_OUT:
        return Result("unbuilt", LEFT_OUT[model_type])
    try:
        cases = eager_cases(model_type)
    except Exception as error:
        return Result("unbuilt", _describe(error))
    try:
        return _check_full(model_type, cases) or _check_window(model_type, *cases["unpadded"])
    except Exception as error:
        if isinstance(error, ValueError) and _is_ours(error):
            return Result("unused" if "no layer of" in str(error) else "refused", str(error))
        if isinstance(error, KeyError) and error.args == ("swept",):
            return Result("refused", "transformers builds it only with attentions from a list")
        return Result("crashed", _describe(error))


def eager_cases(model_type):
    """Pairs of inputs and expected outputs, by name."""
    model = build(model_type, "eager")
    inputs = inputs_for(model)
    expected = run(model, inputs)
    if not expected or any(x.isnan().any() for x in expected):
        raise ArithmeticError("eager attention gives no outputs, or NaN")
    cases = {"unpadded": (inputs, expected)}
    if _ignores_padding(model, inputs):
        cases["left-padded"] = left_padded(inputs), run(model, left_padded(inputs))
    return cases


def _ignores_padding(model, inputs):
    """If not, real tokens depend on outputs at the padding, which mean nothing."""
    if left_padded(inputs) is None:
        return False
    try:
        return distance(*(run(model, left_padded(inputs, filler)) for filler in (3, 4))) < TOLERANCE
    except Exception:
        return False


def _build_with(model_type, pattern):
    ps.hf.register("swept", pattern)
    return build(model_type, "swept")


def _check_full(model_type, cases):
    model = _build_with(model_type, P.full())
    for name, (inputs, expected) in cases.items():
        error = distance(run(model, inputs), expected)
        if error > TOLERANCE:
            return Result("wrong", f"full() is off by {error:.1e} on the {name} batch")
    return None


def _check_window(model_type, inputs, expected):
    for window in WINDOWS:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            change = distance(run(_build_with(model_type, window), inputs), expected)
        if change == float("inf"):
            return Result("wrong", f"{window!r} gives NaN, or outputs of another shape")
        if change > VISIBLE:
            return Result("right")
    for warning in caught:
        if repr(window) in str(warning.message):
            return Result("warned", str(warning.message))
    return Result("silent", f"{window!r} changes the outputs by {change:.1e}")


def _origin(error):
    return traceback.extract_tb(error.__traceback__)[-1]


def _is_ours(error):
    """One from deeper in the library would be a fault of the adapter, not a refusal."""
    return Path(ps.hf.__file__).parent in Path(_origin(error).filename).parents


def _describe(error):
    frame, message = _origin(error), " ".join(str(error).split())[:200]
    return f"{type(error).__name__}: {message} ({Path(frame.filename).name}:{frame.lineno})"
