"""Mounted buckets and network shares lack some operations. A disk that fails is another matter."""

import errno
import os
import stat
from pathlib import Path

import pytest
import torch

import meshwright as mw
from tests.checkpoint.runs import error_of, holding


def failing(monkeypatch, operation, number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode) == (operation == "fsync of a folder"):
            fail()

    if operation == "chmod":
        monkeypatch.setattr(Path, "chmod", fail)
    else:
        monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("store", [mw.save, mw.export])
@pytest.mark.parametrize("number", [errno.EPERM, errno.EINVAL, errno.ENOTSUP])
@pytest.mark.parametrize("operation", ["chmod", "fsync of a folder"])
def test_a_refused_operation_is_done_without(operation, number, store, tmp_path, monkeypatch):
    failing(monkeypatch, operation, number)
    store(tmp_path / "new", holding(x=torch.ones(2)))
    mw.load(tmp_path / "new", model := holding(x=torch.zeros(2)))
    assert model.x.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("operation", "number"), [("chmod", errno.EIO), ("fsync of a folder", errno.EIO), ("fsync of a file", errno.EINVAL)]
)
def test_bytes_that_may_not_be_on_the_disk_fail_the_save(operation, number, tmp_path, monkeypatch):
    mw.save(tmp_path, holding(x=torch.ones(2)))
    failing(monkeypatch, operation, number)
    assert os.strerror(number) in error_of(mw.save, tmp_path, holding(x=torch.zeros(2)))
    mw.load(tmp_path, model := holding(x=torch.zeros(2)))
    assert model.x.tolist() == [1, 1]


def test_all_of_a_save_is_on_the_disk_before_it_is_committed(tmp_path, monkeypatch):
    """Killing a process cannot show this, since only a power cut loses what has not been flushed."""
    flushed, manifest = set(), tmp_path / "meshwright.json"

    def state(file):
        status = os.stat(file)
        return status.st_ino, frozenset(os.listdir(file)) if stat.S_ISDIR(status.st_mode) else status.st_size

    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add((state(descriptor), manifest.exists())))
    mw.save(tmp_path, holding(x=torch.ones(2)))
    assert [file.name for file in tmp_path.rglob("*") if (state(file), False) not in flushed] == []
    assert (state(tmp_path), True) in flushed
