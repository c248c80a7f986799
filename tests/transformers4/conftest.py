import functools
import importlib
import sys
from importlib.util import find_spec

import pytest
from ipu.standin import SITE, sdk
from torch.utils import _pytree


@pytest.fixture(scope="module")
def poptorch():
    """The real one if it is installed, and else the stand-in."""
    if find_spec("poptorch"):
        yield importlib.import_module("poptorch")
        return
    with sdk.enabled(), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SITE)
        patch.setitem(sys.modules, "poptorch", _standin())
        yield sys.modules["poptorch"]


@pytest.fixture(scope="module")
def graphcore(poptorch):
    return pytest.importorskip("optimum.graphcore")


@functools.lru_cache(maxsize=None)
def _standin():
    """Imported once, since optimum-graphcore keeps it."""
    from transformers import modeling_outputs

    for kind in modeling_outputs.ModelOutput.__subclasses__():  # PopTorch returns any kind of dict
        _pytree._register_pytree_node(
            kind,
            lambda output: (list(output.values()), list(output)),
            lambda values, keys, kind=kind: kind(**dict(zip(keys, values))),
        )
    importlib.import_module("poptorch")
    return sys.modules.pop("poptorch")
