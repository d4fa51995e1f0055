"""The command line."""

import os
import signal
import sys

from . import _native


def main() -> int:
    # Python's own handler would hold Ctrl-C back until the command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if "XDG_RUNTIME_DIR" not in os.environ:
        # Mesa's Vulkan layer would print an error as it looks for a display.
        os.environ["WAYLAND_DISPLAY"] = os.devnull
    return _native.main(["hipwright", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
