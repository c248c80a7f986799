import pytest

from support import properties
from support.problems import for_random_problems


@pytest.mark.parametrize("check", properties.ALL)
def test_equals_dense(target, check):
    for_random_problems(target, check)
