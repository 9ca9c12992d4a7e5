import pytest


@pytest.fixture(autouse=True)
def rules_take_small_calls(at_any_size):
    """These tests are of the Python rules, which a user's call of their size may never reach."""
