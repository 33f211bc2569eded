"""A regression gate for a project's own attention kernel: it fails if the new version is wrong or slower.

    git show main:examples/triton_attention.py > old.py
    python examples/regression_gate.py old.py examples/triton_attention.py regression hub

Each file has a function `attention`. The other arguments are suites or files of workloads. It is these three commands:

    undivided bench regression hub --kernel mine=old.py:attention --peers none --out old.jsonl
    undivided bench regression hub --kernel mine=new.py:attention --peers none --out new.jsonl
    undivided compare old.jsonl new.jsonl
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path


def undivided(*arguments: str) -> int:
    return subprocess.run([sys.executable, "-m", "undivided", *arguments]).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new")
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--threshold", default="0.03", help="the share by which a time may rise")
    parser.add_argument("--rounds", default="7")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        records = {version: str(Path(folder, f"{version}.jsonl")) for version in ("old", "new")}

        def bench(version: str) -> int:
            # Both go by one name, so that their records are compared.
            options = [f"--kernel=mine={getattr(given, version)}:attention", f"--rounds={given.rounds}", "--peers=none"]
            return undivided("bench", *given.workloads, *options, f"--out={records[version]}")

        # The old version may be wrong: the new one could be its fix.
        if bench("old") == 2 or (verdict := bench("new")) == 2:
            return 2
        return max(verdict, undivided("compare", *records.values(), f"--threshold={given.threshold}"))


if __name__ == "__main__":
    sys.exit(main())
