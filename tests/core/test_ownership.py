"""Tests for the ownership manifest, which lists the files that kgen wrote."""

import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kgen.core.locks import acquire_file_lock
from kgen.core.ownership import MANIFEST_NAME, FileStatus, NotOwnedError, OwnedDirectory
from kgen.errors import InputError

ROOT = Path("out")


@pytest.fixture
def directory():
    directory = OwnedDirectory(ROOT)
    for name in ("a.txt", "edited.txt", "nested/b.txt"):
        directory.write_file(ROOT / name, b"kgen")
    (ROOT / "edited.txt").write_bytes(b"user")
    (ROOT / "foreign.txt").write_bytes(b"kgen")
    return directory


def test_only_owned_files_are_replaced_without_force(directory):
    directory.write_file(ROOT / "a.txt", b"new")
    assert (ROOT / "a.txt").read_bytes() == b"new"
    for name, message in (("edited.txt", "was modified"), ("foreign.txt", "not written by kgen")):
        with pytest.raises(NotOwnedError, match=message):
            directory.write_file(ROOT / name, b"new")
        assert (ROOT / name).read_bytes() != b"new"
        directory.write_file(ROOT / name, b"new", force=True)
        assert directory.get_status(ROOT / name) is FileStatus.OWNED


def test_only_owned_files_are_removed(directory):
    remaining = directory.remove_files([*directory.list_files(), ROOT / "foreign.txt"])
    assert remaining == sorted(ROOT.iterdir()) == [ROOT / "edited.txt", ROOT / "foreign.txt"]
    (ROOT / "a.txt").write_bytes(b"kgen")
    assert directory.get_status(ROOT / "a.txt") is FileStatus.FOREIGN


def test_reverting_to_earlier_content_or_symlinking_is_a_modification(directory):
    directory.write_file(ROOT / "a.txt", b"new")
    (ROOT / "a.txt").write_bytes(b"kgen")
    (ROOT / "nested/b.txt").unlink()
    (ROOT / "nested/b.txt").symlink_to("../foreign.txt")
    assert {directory.get_status(path) for path in directory.list_files()} == {FileStatus.MODIFIED}


def test_a_copied_directory_keeps_its_ownership(directory):
    copy = OwnedDirectory(Path(shutil.copytree(ROOT, "copy", copy_function=shutil.copyfile)))
    copy.remove_directory()
    assert sorted(path.name for path in copy.root.iterdir()) == ["edited.txt", "foreign.txt"]
    assert b"out" not in (ROOT / MANIFEST_NAME).read_bytes()


@pytest.mark.parametrize("rename_completes", [False, True])
def test_an_interrupted_update_leaves_the_file_owned(directory, monkeypatch, rename_completes):
    def interrupt_rename(source, path):
        if rename_completes:
            source.rename(path)
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupt_rename)
    with pytest.raises(KeyboardInterrupt):
        directory.write_file(ROOT / "a.txt", b"new")
    assert OwnedDirectory(ROOT).get_status(ROOT / "a.txt") is FileStatus.OWNED


def test_truncated_lines_and_names_outside_the_root_are_ignored(directory):
    expected = [*directory.list_files(), ROOT / "z.txt"]
    with (ROOT / MANIFEST_NAME).open("a") as manifest:
        manifest.write('{"name": "../x", "sha256": ["0"]}\n{"name": "/x", "sha256": ["0"]}\n{"na')
    directory.write_file(ROOT / "z.txt", b"kgen")
    assert OwnedDirectory(ROOT).list_files() == expected


def test_a_foreign_file_with_the_manifest_name_is_unchanged():
    Path(MANIFEST_NAME).write_text("user")
    with pytest.raises(InputError, match="not a kgen manifest"):
        OwnedDirectory(Path()).write_file(Path("a.txt"), b"kgen")
    assert [path.read_text() for path in Path().iterdir()] == ["user"]


def test_adoption_requires_the_expected_content(directory):
    digest = hashlib.sha256(b"user").hexdigest()
    directory.adopt_files({ROOT / "foreign.txt": digest, ROOT / "edited.txt": digest})
    assert directory.get_status(ROOT / "foreign.txt") is FileStatus.FOREIGN
    assert directory.get_status(ROOT / "edited.txt") is FileStatus.MODIFIED
    directory.adopt_files({ROOT / "foreign.txt": hashlib.sha256(b"kgen").hexdigest()})
    assert directory.get_status(ROOT / "foreign.txt") is FileStatus.OWNED


def test_concurrent_writers_lose_no_entry_and_the_manifest_is_compacted():
    def write_versions(index):
        directory = OwnedDirectory(ROOT)
        for version in range(40):
            directory.write_file(ROOT / f"{index}.txt", bytes([version]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_versions, range(4)))
    assert len((ROOT / MANIFEST_NAME).read_text().splitlines()) < 80
    OwnedDirectory(ROOT).remove_directory()
    assert not ROOT.exists()


def test_a_lock_leaves_a_foreign_file_unchanged():
    Path("lock").write_text("user")
    with (
        acquire_file_lock(Path("lock")) as first_acquired,
        acquire_file_lock(Path("lock")) as second_acquired,
    ):
        assert first_acquired and not second_acquired
    assert Path("lock").read_text() == "user"
