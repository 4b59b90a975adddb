import importlib.metadata
import subprocess
import sys

import mlx.core as mx

import mlx_paged as mp


def run_python(code, directory):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, cwd=directory)


def test_another_mlx_version_names_both_and_the_cure(tmp_path):
    result = run_python(
        "import mlx.core as mx; mx.__version__ = '0.1.2'; import mlx_paged", tmp_path
    )
    message = result.stderr.splitlines()[-1]
    assert message.startswith("ImportError")
    for expected in ("MLX 0.1.2", f"MLX {mx.__version__}", f"pip install mlx=={mx.__version__}"):
        assert expected in message


def test_needs_no_mlx_lm(tmp_path):
    result = run_python("import sys; sys.modules['mlx_lm'] = None; import mlx_paged", tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_version_is_the_distribution_s():
    assert mp.__version__ == importlib.metadata.version("mlx-paged")
