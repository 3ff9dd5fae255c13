"""The samples in the README and the manual run. test_tutorial.py has those of kernels.md."""

import re
import subprocess
from pathlib import Path

import pytest

import smalt
from kmeans.support import run_python

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def pages_with(language):
    found = [page for page in PAGES if page.name != "kernels.md" and samples(page, language)]
    assert found
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


@pages_with("python")
def test_python_samples_run(page, tmp_path):
    """A page's samples continue one another."""
    run_python("-c", "import smalt\n" + "\n".join(samples(page, "python")), cwd=tmp_path)


def test_the_reference_is_that_of_the_docstrings():
    written = run_python(ROOT / "docs" / "write_reference.py")
    assert written == (ROOT / "docs" / "reference.md").read_text(), "run: make reference"


@pages_with("cpp")
def test_cpp_samples_run(page, tmp_path):
    package, program = Path(smalt.__path__[0]), tmp_path / "sample"
    flags = [f"-I{package}/include", f"-L{package}/lib", f"-Wl,-rpath,{package}/lib", "-lsmalt"]
    for sample in samples(page, "cpp"):
        command = ["c++", "-std=c++20", "-xc++", "-", *flags, "-o", program]
        subprocess.run(command, input=sample, text=True, check=True)
        subprocess.run(program, check=True)
