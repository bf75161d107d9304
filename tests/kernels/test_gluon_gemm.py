import pytest

from autotune import current_target
from autotune.errors import InputError
from autotune.kernels.gluon_gemm import linear
from tests.kernels.test_gemm import assert_right, operands
from tests.support import INTERPRETED


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(256, 384, 512), (77, 130, 200)])
def test_the_gluon_gemm_is_right(shape):
    if current_target().arch not in ("gfx942", "gfx950"):
        pytest.skip("needs gfx942 or gfx950")
    x, w = operands(*shape)
    assert_right(x, w, linear(x, w.T))


@pytest.mark.launches
@pytest.mark.skipif(not INTERPRETED, reason="a GPU runs it")
def test_the_interpreter_says_that_it_cannot_run_gluon():
    x, w = operands(16, 16, 16)
    with pytest.raises(InputError, match="interpreter cannot run Gluon"):
        linear(x, w.T)
