import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.contract.contract")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def require_dependency():
    """Return a function that skips the test if an external dependency is missing, or fails it in CI."""

    def check_dependency(is_available, description):
        if not is_available:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {description}")

    return check_dependency


@pytest.fixture(scope="session")
def data_directory(require_dependency):
    directory = Path(os.environ.get("NEXTCLICK_DATA", Path(__file__).parents[2] / "shared" / "data"))
    require_dependency(directory.is_dir(), "the public datasets; set NEXTCLICK_DATA")
    return directory
