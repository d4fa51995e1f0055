"""Lets kernels compile in child processes, which run this file as a script."""

import importlib.util
import os
import sys


def command(extension: str) -> list[str]:
    """Nothing in an application that embeds or bundles Python, whose executable is its own."""
    is_python = os.path.basename(sys.executable or "").startswith("python")
    return [sys.executable, "-I", "-S", __file__, extension] if is_python else []


def serve(extension: str, *arguments: str) -> None:
    # Importing the package would import NumPy, which takes longer than most kernels do to compile.
    spec = importlib.util.spec_from_file_location("_native", extension)
    if spec and spec.loader:
        native = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(native)
        native.serve_if_asked(arguments)


if __name__ == "__main__":
    serve(*sys.argv[1:])
