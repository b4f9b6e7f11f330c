import pytest


def pytest_itemcollected(item):
    """peft comments on many of the options that these tests choose on purpose."""
    item.add_marker(pytest.mark.filterwarnings("ignore::UserWarning:peft"))
