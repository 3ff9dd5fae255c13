"""Runs clang-tidy on every source file of a build folder, once each, in parallel."""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from smalt._torch_shim import compile_flags

_GCC_ONLY = re.compile(r" -f(vect-cost-model|version-loops)\S*")


def shim_command(root: Path, folder: Path) -> dict[str, object]:
    """The PyTorch shim is compiled on first import, as one unit, and so is in no build folder."""
    sources, unit = sorted(root.glob("python/smalt/torch/_shim/*.cpp")), folder / "shim.cpp"
    unit.write_text("".join(f'#include "{path}"  // NOLINT\n' for path in sources))
    arguments = ["c++", f"-I{root}/include", f"-I{root}/src", *compile_flags(), "-c", str(unit)]
    return {"directory": str(folder), "file": str(unit), "arguments": arguments}


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    root = Path(__file__).resolve().parents[1]
    # Files that are compiled for several instruction sets are checked for the last, the widest.
    commands = {
        entry["file"]: entry
        for entry in json.loads((build / "compile_commands.json").read_text())
        if Path(entry["file"]).is_relative_to(root)
        and Path(entry["file"]).relative_to(root).parts[0] not in (".venv", "build")
    }
    for entry in commands.values():
        entry["command"] = _GCC_ONLY.sub("", entry["command"])
    with tempfile.TemporaryDirectory() as database:
        shim = shim_command(root, Path(database))
        commands = {shim["file"]: shim} | commands
        Path(database, "compile_commands.json").write_text(json.dumps(list(commands.values())))

        def passes(file: str) -> bool:
            command = ["clang-tidy", "--quiet", "--extra-arg=-w", "-p", database, file]
            if file == shim["file"]:  # That check mistakes PyTorch's Tensor for ours.
                command.append(f"--config-file={root}/.clang-tidy")
                command.append("--checks=-bugprone-forward-declaration-namespace")
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            if result.returncode:
                print(result.stdout, result.stderr, flush=True)
            return result.returncode == 0

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            failures = list(pool.map(passes, commands)).count(False)
    print(f"clang-tidy: {failures} of {len(commands)} files have findings")
    return int(failures > 0 or not commands)


if __name__ == "__main__":
    sys.exit(main())
