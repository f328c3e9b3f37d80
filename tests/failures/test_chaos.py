import pytest

from tests.failures import chaos


@pytest.mark.filterwarnings("ignore:across has been traced")
def test_every_read_is_correct_or_names_a_lost_task():
    outcomes = chaos.run(seed=1)
    assert outcomes["right"] > 100 and outcomes["lost"] > 0
