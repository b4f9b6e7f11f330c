import pytest

from tests.hosts.network import two_hosts


@pytest.fixture
def network(tmp_path):
    with two_hosts(tmp_path) as made:
        yield made
