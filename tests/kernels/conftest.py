import os

import pytest

from tests.support.strict import no_fallback  # noqa: F401


@pytest.fixture
def seeds():
    """The seeds of a property test. FXQUANT_TEST_ROUNDS=20 makes every such test twenty times as long."""
    return lambda count: range(count * int(os.environ.get("FXQUANT_TEST_ROUNDS", "1")))
