"""Unpacks Debian's Mesa and LLVM into the user's cache folder, and runs programs from there."""

import getpass
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..clang import ToolchainError

_SUITE = "trixie"
_BACKPORTS = f"{_SUITE}-backports"  # the suite's own Mesa has no shim for Apple GPUs
_LLVM = 19
_PACKAGES = (
    "mesa-drm-shim",
    "mesa-opencl-icd",
    f"clang-{_LLVM}",
    f"llvm-{_LLVM}",
    f"llvm-spirv-{_LLVM}",
)
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


@dataclass(frozen=True)
class Tools:
    root: Path

    @property
    def libraries(self) -> Path:
        return self.root / f"usr/lib/{platform.machine()}-linux-gnu"

    @property
    def opencl_driver(self) -> Path:
        return self.libraries / "libRusticlOpenCL.so.1"

    def llvm(self, tool: str, *arguments: str | Path) -> None:
        self.run(self.root / f"usr/bin/{tool}-{_LLVM}", *arguments)

    def run(
        self,
        program: Path,
        *arguments: str | Path,
        preload: Path | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> str:
        """Returns the program's output and then its messages. It runs under the packages' own
        loader, since they may need a newer C library than the machine's."""
        loader = next(self.libraries.glob("ld-linux-*"))
        search_path = f"{self.libraries}:{self.root}/usr/lib/llvm-{_LLVM}/lib"
        preloading = ("--preload", preload) if preload else ()
        result = subprocess.run(
            [loader, "--library-path", search_path, *preloading, program, *arguments],
            cwd=self.root,  # see _point_mesa_at_its_library
            env={**os.environ, **(environment or {})},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if result.returncode != 0:
            raise ToolchainError(f"{program.name} failed:\n{result.stderr[:8000]}")
        return result.stdout + result.stderr


def tools() -> Tools:
    """Returns the unpacked packages, which the first call downloads."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    root = cache / "mlx-paged" / "apple-registers" / _SUITE
    if not root.exists():
        if not shutil.which("apt-get") or not Path(_KEYRING).exists():
            raise ToolchainError("This needs Debian 12 or 13, which may be in a container")
        print(f"Unpacking Debian's Mesa and LLVM into {root}", file=sys.stderr)
        root.parent.mkdir(parents=True, exist_ok=True)
        # An interrupted run must not leave half a folder.
        with tempfile.TemporaryDirectory(dir=root.parent) as directory:
            unpacked = Tools(Path(directory, "root"))
            for package in _download(Path(directory)):
                _output("dpkg-deb", "--extract", package, unpacked.root)
            _point_mesa_at_its_library(unpacked)
            unpacked.root.rename(root)
    return Tools(root)


def _download(directory: Path) -> list[Path]:
    """Fetches the packages with all that they depend on. This apt has a state of its own, in which
    nothing is installed, so it needs no privileges and leaves the machine's alone."""
    for folder in ("parts", "lists/partial", "archives/partial"):
        (directory / folder).mkdir(parents=True)
    (directory / "status").touch()
    mirror = _mirror()
    (directory / "sources.list").write_text(
        "".join(f"deb [signed-by={_KEYRING}] {mirror} {s} main\n" for s in (_SUITE, _BACKPORTS))
    )
    settings = {
        "Dir::Etc::SourceList": directory / "sources.list",
        "Dir::Etc::SourceParts": directory / "parts",
        "Dir::State::Lists": directory / "lists",
        "Dir::State::status": directory / "status",
        "Dir::State::extended_states": directory / "extended_states",
        "Dir::Cache": directory,
        "Debug::NoLocking": 1,
        "APT::Sandbox::User": getpass.getuser(),
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    _output(*apt, "update", "--error-on=any")
    _output(
        *apt, "install", "--download-only", "--no-install-recommends", "-t", _BACKPORTS, *_PACKAGES
    )
    return sorted(directory.glob("archives/*.deb"))


def _mirror() -> str:
    """The first of apt's sources that is a main archive: its suite has no suffix like -security."""
    listing = _output(
        "apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"
    )
    for line in listing.splitlines():
        suite, _, address = line.partition(" ")
        if suite in ("bookworm", _SUITE, "oldstable", "stable"):
            return address
    raise ToolchainError("apt has no source for Debian 12 or 13")


def _point_mesa_at_its_library(unpacked: Tools) -> None:
    """Mesa has the path of OpenCL's built-in functions compiled in, and no setting for it. A
    relative path of the same length finds them among the packages, and so /usr stays untouched."""
    driver = unpacked.opencl_driver
    driver.write_bytes(driver.read_bytes().replace(b"/usr/lib/clc/", b"usr/lib/clc//"))


def _output(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise ToolchainError(f"{command[0]} failed:\n{result.stderr}")
    return result.stdout
