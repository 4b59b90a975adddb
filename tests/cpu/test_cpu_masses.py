import pytest
from cpu_batches import make_batch

# Every panel width, several query tiles, and keys of more than one task.
LENS, QUERIES = [600, 70, 5, 90, 33, 0, 210], [1, 2, 3, 7, 21, 0, 200]


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        {"dtype": "float16", "cache_format": "int8", "window": 50, "dims": (24, 8)},
        {"cache_format": "fp8", "causal": False, "softcap": 3.0},
        {"dtype": "bfloat16", "cache_format": "uint8", "layouts": ("packed", "plain")},
    ],
    ids=str,
)
def test_masses(kernels, options):
    make_batch(LENS, QUERIES, **options).check_masses(kernels)
