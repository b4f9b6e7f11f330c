import re
import sys
import tomllib
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest

from meshwright.integrations.extras import SUPPORTED_VERSIONS, require_extra
from tests.pages import ROOT


def test_the_supported_versions_are_those_that_pip_installs():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

    def versions(extra):
        found = {}
        for requirement in extras[extra]:
            if other := re.fullmatch(r"meshwright\[(\w+)\]", requirement):
                found |= versions(other[1])
            else:
                name, oldest, too_new = re.fullmatch(r"(\w+)>=([\d.]+)(?:,<([\d.]+))?", requirement).groups()
                found[name] = oldest, too_new
        return found

    assert {extra: versions(extra) for extra in extras.keys() - {"dev"}} == SUPPORTED_VERSIONS


def pretend(monkeypatch, version):
    library = version and SimpleNamespace(__version__=version, __spec__=ModuleSpec("lightning", None))
    monkeypatch.setitem(sys.modules, "lightning", library)


@pytest.mark.parametrize("version", [None, "2.5.9", "1.10", "3.0.0rc1"])
def test_a_missing_or_unsupported_library_names_the_extra(version, monkeypatch):
    pretend(monkeypatch, version)
    with pytest.raises(ImportError, match=rf"lightning>=2.6,<3.*{version or 'not installed'}.*meshwright\[lightning\]"):
        require_extra("lightning", "lightning")


@pytest.mark.parametrize("version", ["2.6.0.dev0", "2.6.6", "2.10.1+local"])
def test_a_supported_version_passes(version, monkeypatch):
    pretend(monkeypatch, version)
    require_extra("lightning", "lightning")
