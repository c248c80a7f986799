import collections
import gc
import os

import hypothesis
import pytest
import torch

from popsparse_py._compat import versions

from support import targets

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is first imported
# Inductor then skips its trial builds and its vector headers, which take most of a minute.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
gc.set_threshold(50_000)  # torch and transformers hold millions of objects, each visited often
_STEPS = {kind: kind.step for kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)}

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--targets",
        help="comma-separated modules of tests/support/targets on which to run the operation "
        "tests; one that is named here fails rather than skips when it is unavailable",
    )


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        named = metafunc.config.getoption("targets")
        metafunc.parametrize(
            "target", named.split(",") if named else targets.names(), indirect=True
        )


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip, where pytest would print one for each test."""
    skipped = terminalreporter.stats.get("skipped", ())
    for reason, count in collections.Counter(report.longrepr[2] for report in skipped).items():
        terminalreporter.write_line(f"{count:4} {reason}")


@pytest.fixture
def target(request):
    """Where an operation test runs: a back end on a device."""
    chosen = targets.load(request.param)
    missing = chosen.missing()
    if missing:
        (pytest.fail if request.config.getoption("targets") else pytest.skip)(missing)
    return chosen


@pytest.fixture(autouse=True, scope="session")
def _frozen_imports():
    """Garbage collections, and searches for live models, skip the objects that imports made."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _optimizer_hooks():
    """Undoes what an earlier test's `torch.compile` does in torch 2.0: it ends all step hooks."""
    for kind in _STEPS if versions.TORCH_VERSION < (2, 1) else ():
        kind.step = torch.optim.Optimizer.profile_hook_step(_STEPS[kind])
        kind.step.hooked = True


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def set_chunk_elements(monkeypatch):
    """Sets the size limits of `portable`, so that small problems are cut up as large ones are."""
    limits = {
        "attention": "chunking._CHUNK_ELEMENTS",
        "products": "matmul_softmax._CHUNK_ELEMENTS",
        "topk": "topk._ELEMENTS_AT_ONCE",
    }

    def set_limits(**elements):
        for name, count in elements.items():
            monkeypatch.setattr(f"popsparse_py._backends.portable.{limits[name]}", count)

    return set_limits
