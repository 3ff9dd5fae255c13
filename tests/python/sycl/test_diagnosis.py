"""What `smalt devices` and `smalt install-sycl` say when something is missing. Needs no SYCL."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from smalt import _core
from smalt._oneapi import record_path
from smalt.cli import install_sycl, main
from sycl.support import python

NO_DEVICES = 'extern "C" void smalt_sycl_devices() {}'


def library(path, source, *flags):
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-x", "none", "-o", path, *flags]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.fixture
def folder(tmp_path):
    """The back end's module, with a record of a build that is not there yet."""
    shutil.copy(record_path().with_name("smalt_backend_sycl.so"), tmp_path)
    record = f"2025.3.2\n{tmp_path}/bin/icpx\n{_core.kernel_headers_digest()}\n"
    (tmp_path / "smalt_sycl.txt").write_text(record)
    return tmp_path


def reason(folder):
    done = python("-m", "smalt", "devices", "--json", SMALT_BACKEND_PATH=str(folder))
    listing = json.loads(done.stdout)
    assert listing["devices"][0]["name"] == "cpu"
    return {missing["backend"]: missing["reason"] for missing in listing["missing"]}["sycl"]


def with_too_new_a_symbol(path):
    """Links against a libstdc++ of the future, which the system's then fails to satisfy."""
    script, future = path.with_name("future.map"), path.with_name("future.so")
    script.write_text("CXXABI_1.3.99 { global: novelty; };")
    options = f"-Wl,-soname,libstdc++.so.6,--version-script={script}"
    library(future, 'extern "C" void novelty() {}', "-nostdlib", options)
    library(path, 'extern "C" void novelty(); void use() { novelty(); }', "-nostdlib", future)


def test_module_not_built(folder):
    assert "module was not built; for an Intel GPU, run `smalt install-sycl`" in reason(folder)


def test_module_left_by_an_earlier_smalt(folder):
    library(folder / "smalt_sycl.so", NO_DEVICES)
    (folder / "smalt_sycl.txt").write_text("2025.3.2\nicpx\n0123\n")
    assert "built for another version of Smalt" in reason(folder)


def test_runtime_missing(folder):
    library(folder / "gone.so", "", "-Wl,-soname,libsycl.so.99")
    library(folder / "smalt_sycl.so", NO_DEVICES, "-Wl,--no-as-needed", folder / "gone.so")
    assert "SYCL runtime of DPC++ 2025.3.2 is missing (libsycl.so.99" in reason(folder)


def test_libstdcxx_too_old_for_the_module(folder):
    with_too_new_a_symbol(folder / "smalt_sycl.so")
    assert "libstdc++ is too old" in reason(folder)


@pytest.mark.skipif(Path("/dev/dri").exists(), reason="a GPU would be explained first")
def test_libstdcxx_too_old_for_the_driver(folder):
    library(folder / "smalt_sycl.so", NO_DEVICES)
    assert "there is no Intel GPU" in reason(folder)
    with_too_new_a_symbol(folder / "driver.so")
    (folder / "etc/OpenCL/vendors").mkdir(parents=True)
    (folder / "etc/OpenCL/vendors/cpu.icd").write_text(f"{folder}/driver.so\n")
    assert "libstdc++ is too old" in reason(folder)


@pytest.mark.parametrize(
    ("banner", "runtime", "message"),
    [
        (None, None, "needs micromamba, mamba or conda on the PATH"),
        ("GNU 12.2.0", None, "is not Intel's DPC++ compiler"),
        ("DPC++ 2024.2.1", None, "is release 2024.2.1; Smalt needs 2025.1 or later"),
        (
            "DPC++ 2025.3.2",
            "2025.1.1",
            "2025.3.2, but this environment has the SYCL runtime 2025.1",
        ),
    ],
)
def test_install_refuses_the_wrong_tools(banner, runtime, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(install_sycl, "_installed_runtime", lambda: runtime)
    if banner:
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/icpx").write_text(f"#!/bin/sh\necho {banner}")
        (tmp_path / "bin/icpx").chmod(0o755)
    assert main(["install-sycl", "--toolchain", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err


def test_install_leaves_a_folder_in_use_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(install_sycl, "_installed_runtime", lambda: None)
    (tmp_path / "thesis.txt").touch()
    assert main(["install-sycl", "--toolchain", str(tmp_path)]) == 1
    assert "is not empty" in capsys.readouterr().err
    assert (tmp_path / "thesis.txt").exists()
