from contextlib import ExitStack
from functools import cache

import pytest

from tests.compatibility.released_data import load_expected, observe_deployment, open_fixture


@pytest.fixture(scope="package")
def get_released_service(request, tmp_path_factory):
    """Return a function of (fixture name, database) that starts each service once.

    It returns the deployment, the release's observations, and the current code's, read before any test changes data.
    """
    with ExitStack() as stack:

        @cache
        def start_service(name, database):
            postgres = request.getfixturevalue("postgres") if database == "postgres" else None
            expected = load_expected("sqlite" if name == "sqlite" else "postgres")
            if name == "backup":
                expected["row_counts"]["audit_events"] += 1  # the import's own event
            deployment = stack.enter_context(open_fixture(name, tmp_path_factory.mktemp(name), postgres))
            return deployment, expected, observe_deployment(deployment, expected["manifest"])

        yield start_service
