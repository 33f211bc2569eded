"""The `undivided` command, with the peers that this environment has."""

import signal
import sys

from . import _native
from ._peers import Peers


def main() -> int:
    # Python's own handler would wait until the command returns.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.lab(["undivided", *sys.argv[1:]], Peers())


if __name__ == "__main__":
    sys.exit(main())
