"""Makes a new save the checkpoint by one atomic rename. Until then the old checkpoint is untouched.

An uncommitted save is a manifest, "ID.json", and a folder "ID". The manifest is made first, and the rename uses it up.
So once it is gone, a save either has been committed or never will be. That is what makes it safe to delete one without
a lock, even while another program saves to the same path.
"""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from meshwright.base import limits
from meshwright.checkpoint.errors import CheckpointError
from meshwright.checkpoint.format import INDEX, MANIFEST, SAVE_ID, read_manifest, read_object
from meshwright.checkpoint.storage import flush


@dataclass(frozen=True)
class SaveTransaction:
    path: Path
    save_id: str

    @property
    def folder(self) -> Path:
        return self.path / self.save_id

    @property
    def manifest(self) -> Path:
        return self.path / f"{self.save_id}.json"

    def begin(self, manifest: bytes, index: bytes) -> None:
        """Write the manifest and the index. What killed saves have left is removed first, to free its space."""
        _require_ours(self.path / MANIFEST)
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for folder in made:
            flush(folder.parent)
        for other in self._others():
            other.discard()
        _write(self.manifest, manifest)
        self.folder.mkdir()
        flush(self.path)
        self._remove_replaced()
        _write(self.folder / INDEX, index)

    def commit_if_complete(self, files: Collection[str]) -> bool:
        """Commit if all `files` exist, and return whether this call did so.

        Each rank tries after writing its own files, so the last to finish commits without a message.
        """
        if not set(os.listdir(self.folder)).issuperset(files):
            return False
        flush(self.folder)
        try:
            self.manifest.replace(self.path / MANIFEST)
        except FileNotFoundError:  # Another rank was first, or another save has discarded this one.
            return False
        flush(self.path)
        self._remove_replaced()
        return True

    def discard(self) -> None:
        """Delete this save, unless it has been committed."""
        with suppress(FileNotFoundError):
            self.manifest.unlink()
            # A copy that never deletes, as rsync makes, can have the manifest under both of its names.
            if not self._may_be_committed():
                shutil.rmtree(self.folder, ignore_errors=True)

    def _may_be_committed(self) -> bool:
        try:
            return (self.path / MANIFEST).exists() and read_manifest(self.path)["save"] == self.save_id
        except CheckpointError:
            return True

    def _remove_replaced(self) -> None:
        """Delete all other saves but the committed one.

        Call it just after changing `path`, or a network file system may give an old manifest from its cache.
        """
        with suppress(OSError, CheckpointError):  # With no manifest to say which save counts, all stay.
            for other in self._others():
                other.discard()
                if read_manifest(self.path)["save"] != other.save_id:
                    shutil.rmtree(other.folder, ignore_errors=True)

    def _others(self) -> list["SaveTransaction"]:
        saves = {name.removesuffix(".json") for name in os.listdir(self.path)} - {self.save_id}
        return [SaveTransaction(self.path, save_id) for save_id in saves if SAVE_ID.fullmatch(save_id)]


def _require_ours(file: Path) -> None:
    """Refuse to replace a user's own JSON file that has the manifest's name. A damaged manifest may be replaced."""
    try:
        fields = read_object(file, limits.MANIFEST_BYTES)
        ours = fields.get("format") == "meshwright" or "sha256" in fields
    except CheckpointError:
        ours = not file.is_file() or file.stat().st_size <= limits.MANIFEST_BYTES.most
    if not ours:
        raise CheckpointError(f"{file} is not a checkpoint's manifest, and a save would replace it. Use another path.")


def _write(file: Path, data: bytes) -> None:
    try:
        file.write_bytes(data)
        flush(file)
    except OSError as error:
        raise CheckpointError(f"Cannot write {file}: {error.strerror}.") from error
