"""Runs clang-tidy on every translation unit of a build folder, in parallel.

A unit that passed is not checked again until its command, a file that it reads, the configuration
or clang-tidy changes. That record is in the user's cache, so it serves every checkout.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_GCC_ONLY = re.compile(
    r" -f(vect-cost-model|version-loops|no-schedule-insns2|no-ipa-icf|no-gcse)\S*"
)


def units_of(build: Path) -> dict[str, dict[str, str]]:
    """Ours, by file. The portable kernels are the same text for every instruction set."""
    units = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        is_fetched = {"site-packages", "_deps"} & set(file.parts) or "nanobind" in entry["output"]
        if file.is_relative_to(ROOT) and not is_fetched and file.name != "embedded_headers.cpp":
            units[re.sub(r"(smalt_(portable|modest))_\w+", r"\1", entry["file"])] = entry
    return {unit["file"]: unit for unit in units.values()}


def fingerprint(unit: dict[str, str], tool: bytes) -> str:
    words = shlex.split(unit["command"])
    listing = [*words[: words.index("-o")], "-E", unit["file"], "-C"]  # NOLINT is a comment.
    text = subprocess.run(listing, cwd=unit["directory"], capture_output=True, check=True).stdout
    everything = tool + unit["command"].encode() + text
    return hashlib.sha256(everything.replace(bytes(ROOT), b"")).hexdigest()


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    units = units_of(build)
    passed = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "smalt-clang-tidy")
    passed.mkdir(parents=True, exist_ok=True)
    config = ROOT / ".clang-tidy"
    tool = subprocess.check_output(["clang-tidy", "--version"]) + config.read_bytes()
    with tempfile.TemporaryDirectory() as database:
        for_clang = [u | {"command": _GCC_ONLY.sub("", u["command"])} for u in units.values()]
        Path(database, "compile_commands.json").write_text(json.dumps(for_clang))

        def passes(file: str) -> bool:
            stamp = passed / fingerprint(units[file], tool)
            if stamp.exists():
                return True
            command = ["clang-tidy", "--quiet", "--extra-arg=-w", f"--config-file={config}"]
            if "smalt_torch" in units[file]["output"]:  # It mistakes PyTorch's Tensor for ours.
                command.append("--checks=-bugprone-forward-declaration-namespace")
            result = subprocess.run(
                [*command, "-p", database, file], capture_output=True, text=True, check=False
            )
            if result.returncode:
                print(result.stdout, result.stderr, flush=True)
            else:
                stamp.touch()
            return result.returncode == 0

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            failures = list(pool.map(passes, units)).count(False)
    print(f"clang-tidy: {failures} of {len(units)} translation units have findings")
    return int(failures > 0 or not units)


if __name__ == "__main__":
    sys.exit(main())
