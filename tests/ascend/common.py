import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def program(name):
    """Builds one of this folder's C++ tests."""
    path = ROOT / "build" / "npu-sim" / name
    make = ["make", "-s", "-f", ROOT / "npu_sim" / "Makefile", path]
    subprocess.run(["flock", path.with_name("lock"), *make], check=True)
    return path


def output(*command):
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout
