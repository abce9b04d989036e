"""Compilers read every kernel's source for Metal and for CUDA. None of it runs here."""

import itertools
import platform
import subprocess
from pathlib import Path
from unittest import mock

import mlx.core as mx
import pytest

import mlx_backend as optim
from conformance.checking import runner
from conformance.targets import open_targets
from mlx_backend.kernels.device import CUDA, SIMULATOR
from mlx_backend.kernels.dtypes import dtype_name
from mlx_backend.kernels.generator.kernel import Role
from mlx_backend.kernels.generator.program import buffer_name, traced
from mlx_backend.kernels.launchers import gpu, simulator
from mlx_backend.kernels.launchers.launcher import headers
from tests.mlx_backend.helpers import on
from tests.support import ELEMENTWISE, settings_for, takes_state_dtype

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="a Mac has Metal itself")


@pytest.fixture(scope="module")
def launched():
    """The kernels and the Metal sources of the golden cases, and of every way to store state."""
    kernels, sources = {}, {}

    def launch(kernel, shapes):
        kernels[kernel, len(shapes) > 1] = None
        return gpu.GpuLaunch(SIMULATOR, kernel, shapes)

    def compiled(text, compile=simulator._compiled):
        sources[text] = None
        return compile(text)

    stored = itertools.product(ELEMENTWISE, [mx.bfloat16, mx.float16], ["bfloat16", "int8"])
    with (
        mock.patch.object(SIMULATOR, "launch", launch),
        mock.patch.object(simulator, "_compiled", compiled),
    ):
        results = runner.check(open_targets("mlx_backend", "metal-simulator")[0])
        for rule, dtype, state_dtype in stored:
            kept = state_dtype if takes_state_dtype(rule, state_dtype) else None
            settings = settings_for(rule) | {"state_dtype": kept, "max_tensor_norm": 1.0}
            settings["rounding"] = "stochastic" if state_dtype == "bfloat16" else "residual"
            xs = [mx.ones(size, dtype) for size in (1, 2, 9, 1500)]
            with on("metal-simulator"):
                getattr(optim, rule)(**settings).apply_gradients(xs, xs)
                optim.SGD(1.0).accumulate(xs)
    assert "failed" not in {result.status for result in results}
    assert {"rotary", "norm", "stack", "mean", "RiemannianAdam", *ELEMENTWISE} <= {
        k.name for k, _ in kernels
    }
    return list(kernels), list(sources)


def address_space_errors(source):
    command = [
        "clang++",
        "-xc++",
        "-std=c++14",
        "-fsyntax-only",
        "-w",
        "-DCHECK_ADDRESS_SPACES",
        "-",
    ]
    command += ["-mavx512fp16"] * (platform.machine() == "x86_64")  # for the type _Float16
    text = headers("metal_stand_in") + source
    return subprocess.run(command, input=text, text=True, capture_output=True).stderr


def test_every_pointer_stays_in_its_metal_address_space(launched):
    _, sources = launched
    assert sum("const constant float* buffer1_g" in source for source in sources) > 5
    assert [errors for errors in map(address_space_errors, sources) if errors] == []
    packed = next(source for source in sources if "const device float* buffer1_g" in source)
    mixed = packed.replace("const device float* buffer1_g", "const constant float* buffer1_g")
    assert "address space" in address_space_errors(mixed)


CUDA_TYPES = {"float32": "float", "bfloat16": "__nv_bfloat16", "float16": "__half", "bool": "bool"}
# What MLX's own header brings that the kernels use.
CUDA_HEADER = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda/std/array>
#include <cuda/std/cstdint>
using Shape = cuda::std::array<int32_t, 10>;
using Strides = cuda::std::array<int64_t, 10>;
"""


def cuda_source(kernel, several):
    """The source in the frame that `mx.fast.cuda_kernel` puts around it."""

    def type_of(dtype):
        return CUDA_TYPES.get(dtype_name(dtype), f"{dtype_name(dtype)}_t")

    slots = CUDA.slots(kernel, 1 + several)
    source, parameters = gpu.source_of(CUDA, kernel, slots), ["const int64_t* members"]
    for name, operand in kernel.operands.items():
        for slot in range(slots if operand.role is Role.SEPARATE else 1):
            parameters.append(f"const {type_of(operand.dtype)}* {(own := buffer_name(name, slot))}")
            for part, kind in (("shape", "Shape"), ("strides", "Strides"), ("ndim", "int")):
                if f"{own}_{part}" in source.source:
                    parameters.append(f"const __grid_constant__ {kind} {own}_{part}")
    for name, (value, _) in traced(kernel).items():
        for slot in range(slots if kernel.role_of(name) is Role.SEPARATE else 1):
            parameters.append(f"{type_of(value.dtype)}* {buffer_name(f'new_{name}', slot)}")
    frame = f"__global__ void {source.name}({', '.join(parameters)}) {{\n{source.source}\n}}"
    return source.header, f"namespace mlx::core::cu {{\n{frame}\n}}\n"


def nvrtc_errors(text):
    import nvidia
    from cuda.bindings import nvrtc

    includes = [path for root in nvidia.__path__ for path in Path(root).glob("cu*/include")]
    options = [f"-I{folder}" for path in includes for folder in (path, path / "cccl")]
    options = [option.encode() for option in [*options, "-arch=sm_90", "-std=c++17", "-w"]]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernels.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    return log.decode() if status != nvrtc.nvrtcResult.NVRTC_SUCCESS else ""


def test_every_kernel_compiles_for_cuda(launched):
    (header, *_), frames = zip(*(cuda_source(*variant) for variant in launched[0]), strict=True)
    assert nvrtc_errors(CUDA_HEADER + header + "".join(dict.fromkeys(frames))) == ""
    assert "undefined" in nvrtc_errors(CUDA_HEADER + header + frames[0].replace("tile =", "t ="))
