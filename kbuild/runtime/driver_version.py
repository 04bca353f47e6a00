"""What to say when the NVIDIA driver is older than a package needs.

A CUDA version is a number as cuDriverGetVersion gives it: 12080 is CUDA 12.8.
"""

from __future__ import annotations

# The first release of the driver that supports each CUDA version, from NVIDIA's release notes.
_FIRST_DRIVERS = {
    12000: 525,
    12010: 530,
    12020: 535,
    12030: 545,
    12040: 550,
    12050: 555,
    12060: 560,
    12080: 570,
    12090: 575,
    13000: 580,
    13010: 590,
    13020: 595,
    13030: 610,
}


def dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def for_cubins(compiler_version: int) -> int:
    """Return the version that a compiler's cubins need, which is the first of its major version."""
    return compiler_version // 1000 * 1000


def first_driver(version: int) -> int | None:
    """Return the first driver release that supports this CUDA version, such as 580, if known."""
    return _FIRST_DRIVERS.get(version)


def too_old_parts(package: str, needed: int) -> tuple[str, str]:
    """Return the words of `too_old` that come before and after the driver's own CUDA version."""
    release = first_driver(needed)
    driver = f"NVIDIA driver {release} or later" if release else "a later NVIDIA driver"
    if needed % 1000:  # A cubin runs on every driver of its major version. PTX does not.
        other_fix = "build it for this GPU's architecture"
    elif needed > 12000:
        other_fix = "build it with `cuda = 12` in kbuild.toml"
    else:
        other_fix = ""
    before = f"{package} needs {driver} (CUDA {dotted(needed)}), and this driver supports CUDA "
    return before, f": update the driver, or {other_fix}" if other_fix else ": update the driver"


def too_old(package: str, needed: int, found: int) -> str:
    before, after = too_old_parts(package, needed)
    return f"{before}{dotted(found)}{after}"
