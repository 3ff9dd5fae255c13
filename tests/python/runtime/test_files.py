"""A save treats its path as open(path, "wb") would, except that it is all or nothing."""

import json
import os
import stat
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import smalt
from kmeans.support import run_python
from smalt._files import check_replaceable, replacing

NOBODY = 65534


def save(path, contents=b"new"):
    with replacing(path) as file:
        file.write(contents)


def plainly(path, contents=b"new"):
    with open(path, "wb") as file:
        file.write(contents)


@contextmanager
def unprivileged():
    """Root may write anything."""
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


def old(name="file", mode=0o666):
    Path(name).write_bytes(b"the old contents")
    Path(name).chmod(mode)


def in_a_read_only_folder():
    old()
    Path().chmod(0o555)


def with_a_second_name():
    old()
    os.link("file", "twin")


def through_two_links():
    old("real")
    os.symlink("real", "middle")
    os.symlink("middle", "file")


def anothers():
    old()
    if os.geteuid() == 0:
        os.chown("file", 1234, 4321)


SITUATIONS = {
    "absent": lambda: None,
    "private": lambda: old(mode=0o600),
    "read-only": lambda: old(mode=0o444),
    "another's": anothers,
    "a folder": lambda: os.mkdir("file"),
    "a dangling link": lambda: os.symlink("elsewhere", "file"),
    "a link to nowhere": lambda: os.symlink("no/such/folder", "file"),
    "a loop": lambda: os.symlink("file", "file"),
    "two links": through_two_links,
    "a hard link": with_a_second_name,
    "a read-only folder": in_a_read_only_folder,
}


def listing():
    found = {}
    for path in Path().iterdir():
        facts = path.lstat()
        contents = path.read_bytes() if stat.S_ISREG(facts.st_mode) else None
        found[path.name] = facts.st_mode, facts.st_uid, facts.st_gid, facts.st_nlink, contents
    return found


@pytest.fixture
def shared_folder(monkeypatch):
    """Makes and enters a folder that any user can reach."""
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o777)

        def enter(name):
            Path(root, name).mkdir()
            Path(root, name).chmod(0o777)
            monkeypatch.chdir(Path(root, name))

        yield enter
        monkeypatch.undo()


@pytest.mark.parametrize("privileged", [True, False])
@pytest.mark.parametrize("situation", SITUATIONS)
def test_the_outcome_is_that_of_open(situation, privileged, shared_folder):
    def outcome(write):
        shared_folder(write.__name__)
        SITUATIONS[situation]()
        try:
            if privileged:
                write("file")
            else:
                with unprivileged():
                    write("file")
        except OSError as error:
            return error.errno, error.filename, listing()
        return None, None, listing()

    expected = outcome(plainly)
    assert outcome(save) == expected
    assert outcome(check_replaceable)[:2] == expected[:2]


@pytest.mark.parametrize("situation", ["absent", "private", "a hard link", "two links"])
def test_a_failure_changes_nothing(situation, shared_folder):
    shared_folder("here")
    SITUATIONS[situation]()
    before = listing()
    with pytest.raises(ZeroDivisionError), replacing("file") as file:
        file.write(b"new" * (1 // file.write(b"")))
    check_replaceable("file")
    assert listing() == before


def test_a_reader_keeps_the_whole_old_file(tmp_path):
    plainly(tmp_path / "file", b"old")
    with (tmp_path / "file").open("rb") as reader:
        save(tmp_path / "file")
        assert reader.read() == b"old"


def test_a_pipe_is_written_and_stays_one(tmp_path):
    pipe, contents, read = tmp_path / "pipe", os.urandom(3 << 20), []
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: read.append(pipe.read_bytes()), daemon=True)
    reader.start()
    save(pipe, contents)
    reader.join()
    assert read == [contents]
    assert pipe.is_fifo()


def test_a_set_user_id_bit_does_not_pass_to_new_contents(tmp_path):
    old(tmp_path / "file", 0o4755)
    save(tmp_path / "file")
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o755


def test_extended_attributes_stay(tmp_path):
    old(tmp_path / "file")
    try:
        os.setxattr(tmp_path / "file", "user.origin", b"a run")
    except OSError:
        pytest.skip("the file system has no extended attributes")
    save(tmp_path / "file")
    assert os.getxattr(tmp_path / "file", "user.origin") == b"a run"


def test_a_trace_is_saved_the_same_way(tmp_path):
    with smalt.profile() as report:
        smalt.Model(1, 1, {}, "cpu")(np.ones((1, 1), np.float32))
    plainly(tmp_path / "trace", b"old")
    with (tmp_path / "trace").open("rb") as reader:
        report.save_trace(tmp_path / "trace")
        assert reader.read() == b"old"
    assert len(json.loads((tmp_path / "trace").read_text())["traceEvents"]) > 1


ODD_PATHS = """
import numpy as np, pytest, smalt
x = np.zeros(1, np.float32)
smalt.load_kernel("good.hpp")(x)
assert x[0] == 1
with pytest.raises(RuntimeError, match=r"(?s)does not compile.*bad.hpp:2"):
    smalt.load_kernel("bad.hpp")(x)
with smalt.use_emulator(), pytest.raises(RuntimeError, match=r"(?s)good.hpp:2.*x\\[0\\] = 1"):
    smalt.load_kernel("good.hpp")(x[:0])
with pytest.raises(ValueError, match="good.hpp"):
    smalt.Model.load(__import__("os").path.abspath("good.hpp"))
"""


def test_a_path_may_hold_any_bytes(tmp_path):
    folder = tmp_path / os.fsdecode(b'caf\xe9 "\\\n' + "ü".encode())
    (folder / "site-packages").mkdir(parents=True)
    kernel = "struct K { smalt::View<float> x;\nvoid operator()(smalt::Group&) const { %s; } };"
    (folder / "good.hpp").write_text(kernel % "x[0] = 1")
    (folder / "bad.hpp").write_text(kernel % "nonsense")
    path = os.pathsep.join([str(folder / "site-packages"), os.environ.get("PYTHONPATH", "")])
    places = {"PYTHONPATH": path, "SMALT_CACHE_DIR": str(folder / "cache"), "TMPDIR": str(folder)}
    run_python("-c", ODD_PATHS, cwd=folder, SMALT_DEVICE="cpu", **places)
    assert len(list((folder / "cache").iterdir())) == 2
