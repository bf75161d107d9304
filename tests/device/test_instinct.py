"""What the code assumes about AMD's GPUs, which only a real one can confirm."""

import re
import statistics
from pathlib import Path

import pytest
import torch
import triton

from autotune import targets
from autotune.cli.doctor import check_flush
from autotune.device.backend import current_backend, current_target, new_zeros, read_zeros
from autotune.device.timing import Arm
from autotune.kernels.scaled_gemm import fp8_dtypes
from autotune.programs import cause_in
from autotune.targets import Work, family_of
from tests.support import start_python, write
from tests.toys import plain_gemm

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.version.hip, reason="needs AMD's GPU")]


def median_us(run):
    return statistics.median(current_backend().new_timer().measure({0: Arm(run)}, 21)[0])


def test_the_flush_empties_the_cache():
    finding = check_flush(**current_backend().read_times())
    assert finding.status == "ok", finding.text


def test_code_compiled_with_no_device_has_the_devices_limits():
    here, listed = current_target(), family_of(current_target().arch)
    assert (here.lds_bytes, here.wave_size) == (listed.lds_bytes, listed.wave_size)


def test_the_number_of_chiplets_is_the_drivers():
    nodes = Path("/sys/class/kfd/kfd/topology/nodes").glob("*/properties")
    facts = [dict(re.findall(r"(\w+) (\d+)", node.read_text())) for node in nodes]
    known = {
        (int(node["simd_count"]) // int(node["simd_per_cu"]), int(node.get("num_xcc", 1)))
        for node in facts
        if int(node["simd_count"])
    }
    assert (current_target().cu_count, current_target().chiplets) in known


def test_rocminfo_numbers_the_gpus_as_torch_does():
    if targets.find_rocm_program("rocminfo") is None:
        pytest.skip("needs rocminfo")
    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    assert [(gpu.arch, gpu.cu_count) for gpu in targets.visible_rocm_gpus()] == [
        (device.gcnArchName.partition(":")[0], device.multi_processor_count) for device in devices
    ]


def test_the_spin_that_hides_the_hosts_time_grows_with_its_cycles():
    short, long = (median_us(lambda n=n: torch.cuda._sleep(n)) for n in (10**5, 10**6))
    assert long > 5 * short and long > 100


def test_no_real_time_is_rejected_as_beyond_the_hardwares_peak():
    target, zeros = current_target(), new_zeros(2**31)
    a = torch.zeros(8192, 8192, dtype=torch.bfloat16, device="cuda")  # Zeros multiply fastest.
    assert median_us(lambda: read_zeros(zeros)) > target.fastest_possible_us(Work(bytes=2**31))
    assert median_us(lambda: a @ a.T) > target.fastest_possible_us(Work(flops=2 * 8192**3))


def test_a_config_loads_if_and_only_if_its_lds_is_within_the_limit():
    a = torch.ones(256, 256, dtype=torch.float16, device="cuda")
    outcomes = set()
    for stages in range(2, 8):
        arguments = a, a, torch.empty_like(a), 256, 256, 256, 128, 128, 64
        compiled = plain_gemm.warmup(*arguments, grid=(2, 2), num_stages=stages)
        outcomes.add(fits := compiled.metadata.shared <= current_target().lds_bytes)
        if fits:
            plain_gemm[2, 2](*arguments, num_stages=stages)
        else:
            with pytest.raises(triton.OutOfResources):
                plain_gemm[2, 2](*arguments, num_stages=stages)
    assert outcomes == {True, False}


def test_the_library_multiplies_the_fp8_type_that_we_choose():
    if current_target().arch not in ("gfx942", "gfx950"):
        pytest.skip("needs fp8")
    x = torch.ones(32, 64, device="cuda").to(fp8_dtypes()[0])
    one = torch.ones((), device="cuda")
    assert torch._scaled_mm(x, x.T, one, one, out_dtype=torch.bfloat16).eq(64).all()


def test_an_illegal_access_ends_its_process_with_a_message_that_we_know(tmp_path):
    program = """
        import torch, triton, triton.language as tl

        @triton.jit
        def stray(address):
            tl.store(address.to(tl.pointer_type(tl.int32)), 1)

        stray[1,](2**40)
        torch.cuda.synchronize()
    """
    process = start_python(write(tmp_path / "stray.py", program))
    errors = process.communicate(timeout=120)[1]
    assert process.returncode and re.search("(?i)memory", cause_in(errors) or "")
