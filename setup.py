"""Adds the Ascend extension to the package where CANN and torch_npu are found. Elsewhere it is pure Python.

ASCEND_HOME_PATH, which CANN's set_env.sh sets, says where CANN is. SOC_VERSION names the chip: ascend910b1 to
ascend910b4 take the same code.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
PACKAGE = "npu_paged_ops.backends.ascend"
LIBRARIES = ("libnpu_paged_ops_plugin", "libnpu_paged_ops_kernels")


def find_toolchain() -> dict[str, Path] | str:
    """CMake's variables, or what is missing. Nothing is imported: torch_npu needs a driver for that."""
    if not os.environ.get("ASCEND_HOME_PATH"):
        return "ASCEND_HOME_PATH is not set (source CANN's set_env.sh)"
    cann = Path(os.environ["ASCEND_HOME_PATH"])
    scripts = [cann / folder / "tikcpp/ascendc_kernel_cmake/ascendc.cmake" for folder in ("tools", "compiler")]
    script = next(filter(Path.exists, scripts), None)
    if script is None:
        return f"the CANN in {cann} has no ascendc.cmake (install its toolkit)"
    found = {"ASCEND_CANN_PACKAGE_PATH": cann, "ASCENDC_CMAKE": script}
    for name in ("torch", "torch_npu"):
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            return f"{name} is not in the build's environment (install it, and give pip --no-build-isolation)"
        found[f"{name.upper()}_DIR"] = Path(spec.origin).parent
    return found


class BuildWithCann(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """torch loads these as plain libraries, so they have no Python ABI tag."""
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extensions(self) -> None:
        assert isinstance(TOOLCHAIN, dict)
        if shutil.which("cmake") is None:
            raise SystemExit("npu_paged_ops: building the Ascend extension needs cmake (pip install cmake)")
        build = Path(self.build_temp).resolve()
        settings = TOOLCHAIN | {
            "SOC_VERSION": os.environ.get("SOC_VERSION", "ascend910b1").lower(),
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_INSTALL_PREFIX": build / "install",
        }
        options = [f"-D{name}={value}" for name, value in settings.items()]
        subprocess.run(["cmake", "-S", ROOT / "op_plugin", "-B", build, *options], check=True)
        subprocess.run(["cmake", "--build", build], check=True)
        for name in LIBRARIES:
            target = Path(self.get_ext_fullpath(f"{PACKAGE}.{name}"))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)  # a running process may have the old one mapped
            shutil.copy(build / "lib" / target.name, target)


TOOLCHAIN = find_toolchain()
if isinstance(TOOLCHAIN, str):
    print(f"npu_paged_ops: building without the Ascend extension, because {TOOLCHAIN}", file=sys.stderr)
    setup()
else:
    setup(ext_modules=[Extension(f"{PACKAGE}.{name}", []) for name in LIBRARIES], cmdclass={"build_ext": BuildWithCann})
