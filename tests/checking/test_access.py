import weakref

import pytest
import torch
import triton
import triton.language as tl

from autotune.checking.tensors import kernel_access
from autotune.kernels.gemm_kernels import descriptor_gemm, pointer_gemm
from autotune.kernels.gluon_gemm import gluon_gemm
from autotune.kernels.warpgroup_kernel import warpgroup_gemm


@triton.jit
def advance_and_store(source, target, step):
    tl.store(target, tl.load(source))
    return source + step


@triton.jit
def through_a_helper(a, b, c, n):
    a = advance_and_store(a, target=b, step=n)
    tl.atomic_add(c, tl.load(a))


@triton.jit
def reused_name(a, b, c, n):
    pointer = a + n
    index = tl.load(pointer).to(c.dtype.element_ty)
    pointer = b + index
    tl.store(pointer, index)


@triton.jit
def swapped_in_a_loop(a, b, c, n):
    for _ in range(n):
        tl.store(a, 0)
        a, b = b, a


@triton.jit
def chosen_by_a_branch(a, b, c, n):
    pointer = a
    if n > 1:
        pointer = tl.where(n > 2, b, a)
    tl.store(pointer, tl.load(c))


@triton.jit
def block_pointers(a, b, c, n):
    source = tl.make_block_ptr(a, (n,), (1,), (0,), (16,), (0,))
    target = tl.make_tensor_descriptor(b, [n], [1], [16])
    target.store([0], tl.load(tl.advance(source, (16,))))


@triton.jit
def from_a_table(a, b, c, n):
    tl.store(tl.load(a).to(tl.pointer_type(tl.float32)) + n, 0.0)


@triton.jit
def by_an_unknown_function(a, b, c, n):
    c(a)


@pytest.mark.parametrize(
    ("kernel", "reads", "writes"),
    [
        (through_a_helper, "ac", "bc"),
        (reused_name, "a", "b"),
        (swapped_in_a_loop, "", "ab"),
        (chosen_by_a_branch, "c", "ab"),
        (block_pointers, "a", "b"),
        (by_an_unknown_function, "ac", "ac"),
        (pointer_gemm, "ab", "c"),
        (descriptor_gemm, "ab", "c"),
        (gluon_gemm.fn, "wx", "y"),
    ],
)
def test_pointers_are_followed_to_their_loads_and_stores(kernel, reads, writes):
    pointers = set(kernel.arg_names[:3])
    arguments = {name: object() if name in pointers else 1 for name in kernel.arg_names}
    assert [names & pointers for names in kernel_access(kernel, arguments)] == [
        set(reads),
        set(writes),
    ]


def test_pointers_are_followed_into_specialised_warps():
    descriptors = {"a0", "a1", "a2", "b", "c"}
    reads, writes = kernel_access(warpgroup_gemm, {})
    assert (reads >= descriptors, writes & descriptors) == (True, {"c"})


def test_an_address_from_a_table_could_be_anywhere():
    assert (
        kernel_access(from_a_table, {"a": object(), "b": object(), "c": object(), "n": 1}) is None
    )


def test_following_pointers_keeps_no_global_alive():
    def store_one(a):
        tl.store(a, 1)

    alive = weakref.ref(globals().setdefault("WEIGHTS", torch.ones(1)))
    assert kernel_access(triton.jit(store_one), {"a": object()}).writes == {"a"}
    del globals()["WEIGHTS"]
    assert alive() is None
