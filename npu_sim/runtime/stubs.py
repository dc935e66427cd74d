"""Prints C stubs for the symbols that torch_npu's libraries want from CANN: `stubs.py TORCH_NPU_DIR LIBRARY`.

They only let those libraries load. A stub fails when called, and is weak, so that acl.cpp can replace it.
"""

import re
import subprocess
import sys
from pathlib import Path

WANTED = {"ascendcl": r"(acl|Msprof|rt[A-Z])\w*", "atb": r"_ZN3atb\w+"}
MUST_SUCCEED = r"Msprof|aclGetTensorDesc|aclDestroy"
ACL_ERROR_FEATURE_UNSUPPORTED = 200006


def main(package: Path, library: str) -> None:
    files = [*package.glob("lib/*.so"), *package.glob("_C*.so")]
    listing = subprocess.run(["nm", "-Du", *files], check=True, capture_output=True, text=True).stdout
    for name in sorted({word for word in listing.split() if re.fullmatch(WANTED[library], word)}):
        status = 0 if re.match(MUST_SUCCEED, name) else ACL_ERROR_FEATURE_UNSUPPORTED
        print(f"__attribute__((weak)) long {name}(void) {{ return {status}; }}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
