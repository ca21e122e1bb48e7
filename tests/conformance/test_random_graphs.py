import pytest
from random_graphs import check


@pytest.mark.parametrize("seed", range(200))
def test_passes_change_no_result(seed):
    check(seed, with_peer=False)
