"""The `undivided` command, with the peers that this environment has."""

import signal
import sys
from pathlib import Path

from . import _native
from ._kernel import export
from .lab._bench import Implementations


def main() -> int:
    # Python's own handler would wait until the command returns.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    match sys.argv[1:]:
        case ["export-kernel", "--", folder]:
            return _export_kernel(Path(folder))
        case ["export-kernel", folder] if folder and not folder.startswith("-"):
            return _export_kernel(Path(folder))
    return _native.lab(["undivided", *sys.argv[1:]], Implementations())


def _export_kernel(folder: Path) -> int:
    try:
        export(folder)
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"Wrote {folder}. Load it with kernels.get_local_kernel(Path({str(folder)!r})).")
    return 0


if __name__ == "__main__":
    sys.exit(main())
