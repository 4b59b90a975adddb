"""Compiled CUDA kernels are kept on disk, and no state of the disk gives a wrong one."""

import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import pytest
from support import ROOT
from wheels import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA runs only on Linux")

SOURCE = "template <int N> __global__ void test(int* out) { *out = N + 1; }"


@pytest.fixture(scope="module")
def program(tmp_path_factory: pytest.TempPathFactory) -> Path:
    import nvidia

    (nvrtc,) = (path for root in nvidia.__path__ for path in Path(root).glob("*/lib/libnvrtc.so.*"))
    folders = [ROOT / "cpp", Path(mx.__file__).parent / "include", nvrtc.parents[1] / "include"]
    sources = ["cpp/gpu/kernel.cpp", "tests/builds/compile_cuda.cpp"]
    sources += ["cpp/launchers/cuda/compiler.cpp", "cpp/launchers/cuda/disk_cache.cpp"]
    program = tmp_path_factory.mktemp("cuda") / "compile_cuda"
    flags = ["-std=c++20", *(f"-I{folder}" for folder in folders)]
    # The old kind of search path also serves the library that NVRTC opens by itself.
    flags += [f"-Wl,--disable-new-dtags,-rpath,{nvrtc.parent}"]
    run(*os.environ.get("CXX", "c++").split(), *flags, *sources, nvrtc, "-o", program, cwd=ROOT)
    return program


@pytest.fixture
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "mlx-paged" / "cuda"


def compiled(program: Path, source: str = SOURCE, n: int = 1, architecture: int = 80) -> bytes:
    result = subprocess.check_output([program, source, str(n), str(architecture)])
    assert result.startswith(b"_Z4testILi%dEEvPi \x7fELF" % n)
    return result


def test_a_second_process_does_not_compile(program: Path, folder: Path) -> None:
    first = compiled(program)
    (file,) = folder.iterdir()
    os.utime(file, (0, 0))
    assert compiled(program) == first
    assert file.stat().st_mtime == 0


@pytest.mark.parametrize(
    "other", [(SOURCE.replace("+", "-"), 1, 80), (SOURCE, 2, 80), (SOURCE, 1, 90)]
)
def test_kernels_keep_apart_even_under_one_file_name(
    program: Path, folder: Path, other: tuple[str, int, int]
) -> None:
    first = compiled(program)
    (file,) = folder.iterdir()
    assert compiled(program, *other) != first
    (other_file,) = set(folder.iterdir()) - {file}
    other_file.replace(file)
    assert compiled(program) == first


DAMAGE: dict[str, Callable[[bytes], bytes]] = {
    "empty": lambda data: b"",
    "cut_in_the_key": lambda data: data[:60],
    "cut_in_the_image": lambda data: data[:-1],
    "longer": lambda data: data + b"\0",
    "zeros": lambda data: bytes(len(data)),
    "one_bit": lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_replaced(program: Path, folder: Path, damage: str) -> None:
    first = compiled(program)
    (file,) = folder.iterdir()
    whole = file.read_bytes()
    file.write_bytes(DAMAGE[damage](whole))
    assert compiled(program) == first
    assert file.read_bytes() == whole


def test_many_processes_write_at_once(program: Path, folder: Path) -> None:
    with ThreadPoolExecutor(16) as pool:
        results = set(pool.map(compiled, [program] * 16))
    assert results == {compiled(program)}
    assert len(list(folder.iterdir())) == 1


def test_a_folder_that_cannot_be_made_is_no_error(program: Path, folder: Path) -> None:
    folder.parent.touch()
    compiled(program)


def test_a_file_that_cannot_be_replaced_leaves_no_litter(program: Path, folder: Path) -> None:
    first = compiled(program)
    (file,) = folder.iterdir()
    file.unlink()
    file.mkdir()
    assert compiled(program) == first
    assert list(folder.iterdir()) == [file]


def test_the_default_is_under_home(
    program: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("HOME", raising=False)
    compiled(program)
    assert not any(tmp_path.iterdir())
    monkeypatch.setenv("HOME", str(tmp_path))
    compiled(program)
    assert any((tmp_path / ".cache/mlx-paged/cuda").iterdir())
