import pytest

from support import targets

POPTORCH_TARGETS = ["ipu", "ipu_model"]


def pytest_collection_modifyitems(config, items):
    """Here, the `target` fixture means the stand-in and real PopTorch only."""

    def wanted(item):
        name = item.callspec.params.get("target") if hasattr(item, "callspec") else None
        return item.path.parent.name != "ipu" or name is None or name in POPTORCH_TARGETS

    items[:] = filter(wanted, items)


@pytest.fixture
def standin():
    """For tests that look inside the stand-in."""
    target = targets.load("ipu")
    if target.missing():
        pytest.skip(target.missing())
    return target
