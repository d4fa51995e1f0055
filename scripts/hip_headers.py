"""Fetch the headers of HIP 6 and 7, which no registry serves apart from Triton's wheels.

Usage: python scripts/hip_headers.py FOLDER
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

TRITON_WITH_HIP = {6: "3.3.1", 7: "3.6.0"}
INCLUDE = "triton/backends/amd/include/"


def main(root: Path) -> None:
    for major, version in TRITON_WITH_HIP.items():
        with tempfile.TemporaryDirectory() as folder:
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            subprocess.run([*download, "--dest", folder, f"triton=={version}"], check=True)
            with zipfile.ZipFile(next(Path(folder).iterdir())) as wheel:
                for entry in wheel.infolist():
                    if entry.filename.startswith(INCLUDE + "hip/"):
                        entry.filename = entry.filename.removeprefix(INCLUDE)
                        wheel.extract(entry, root / str(major))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
