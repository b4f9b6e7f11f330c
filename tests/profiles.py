"""Whether this run is `make test-long`, under which some tests take all their cases and not only a sample."""

from hypothesis import settings

LONG = settings.default is settings.get_profile("long")
