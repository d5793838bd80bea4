import os

import pytest


@pytest.fixture
def seeds():
    """The seeds of a property test. FXQUANT_TEST_ROUNDS=20 makes every such test twenty times as long."""
    return lambda count: range(count * int(os.environ.get("FXQUANT_TEST_ROUNDS", "1")))
