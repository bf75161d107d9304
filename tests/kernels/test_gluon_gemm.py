import pytest

from autotune import current_target
from autotune.kernels.gluon_gemm import linear
from tests.kernels.test_gemm import assert_right, operands


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(256, 384, 512), (77, 130, 200)])
def test_the_gluon_gemm_is_right(shape):
    if current_target().arch not in ("gfx942", "gfx950"):
        pytest.skip("needs gfx942 or gfx950")
    x, w = operands(*shape)
    assert_right(x, w, linear(x, w.T))
