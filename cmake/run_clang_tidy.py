"""Runs clang-tidy on every source file of a build folder, once each, in parallel."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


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
    with tempfile.TemporaryDirectory() as database:
        Path(database, "compile_commands.json").write_text(json.dumps(list(commands.values())))

        def passes(file: str) -> bool:
            command = ["clang-tidy", "--quiet", "--extra-arg=-w", "-p", database, file]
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
