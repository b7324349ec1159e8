"""What the kernels compile to for an A100 and an H100. No GPU is needed."""

import re
import subprocess
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from fednbo_kernels import (  # noqa: E402
    triton_convolution,
    triton_dense,
    triton_depthwise,
    triton_elementwise,
    triton_support,
)
from fednbo_kernels.dense import GradientFactors, Layout, allocate  # noqa: E402
from fednbo_kernels.randomness import RandomStreams  # noqa: E402
from fednbo_kernels.triton_adamw import adamw_kernel, triton_adamw  # noqa: E402
from fednbo_kernels.triton_loss import loss_kernel, triton_loss  # noqa: E402


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def built(request, monkeypatch, tmp_path_factory):
    """Launches stop after compiling, with the arguments and options that a GPU would get."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    binaries = []
    modules = triton_dense, triton_convolution, triton_depthwise, triton_elementwise
    layers = [entry for module in modules for entry in vars(module).items()]
    for kernel in (
        loss_kernel,
        adamw_kernel,
        *(one for name, one in layers if name.endswith("_kernel")),
    ):

        def compile_only(*args, run=kernel.run, **options):
            binaries.append(run(*args, **{**options, "warmup": True}))

        monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
        monkeypatch.setattr(kernel, "run", compile_only)
    return binaries


def build_loss(members, heads, classes, anchors, fit, dtype=torch.bfloat16, with_loss=True):
    triton_loss(
        torch.empty(members, heads, classes, anchors + fit, dtype=dtype),
        torch.empty(heads, classes, anchors),
        torch.empty(members, heads, fit, dtype=torch.int64),
        torch.empty(members, heads, fit),
        torch.empty(2 * members)[members:],
        2,
        with_loss,
    )


def build_adamw(members, size, dtype=torch.bfloat16, guarded=False):
    master, low = [torch.empty(members, size)], [torch.empty(members, size, dtype=dtype)]
    each = torch.empty(2 * members)[members:]
    copies = None if dtype == torch.float32 else low
    guards = (each.bool(), each) if guarded else ()
    triton_adamw(master, low, master, master, each, each, 0, copies, *guards)


def build_layers(members, anchors, fit):
    def empty(*size):
        return torch.empty(size, dtype=torch.bfloat16)

    rows, rates = anchors + fit, torch.empty(members)
    for inputs, outputs, layout in (784, 128, Layout.UNITS_LAST), (128, 10, Layout.ROWS_LAST):
        weight, bias = empty(members, outputs, inputs), empty(members, outputs)
        shared = empty(anchors, inputs) if anchors and inputs == 784 else None
        private = empty(members, rows if shared is None else fit, inputs)
        triton_dense.forward(
            shared, private, weight, bias, True, layout, triton_dense.FORWARD_TILES[0]
        )
        gradient = allocate(weight, (members, rows, outputs), layout)
        states = [(*[tensor.float()] * 3, tensor) for tensor in (weight, bias)]
        factors = GradientFactors(gradient, shared, private)
        triton_dense.update(factors, states, rates, rates, 0, triton_dense.UPDATE_TILES[0])
    triton_dense.backward(gradient, weight, private, True, triton_dense.BACKWARD_TILES[0])
    keys = RandomStreams(rates.int()).draw_keys(private.shape[1:])
    triton_elementwise.apply_fused_dropout(private, keys, 0.1)

    images, weight = empty(fit, members * 96, 7, 7), empty(members, 96, 1, 5, 5)
    leaves, tile = (images.requires_grad_(), weight.requires_grad_()), triton_depthwise.TILES[0]
    maps = triton_depthwise.DepthwiseConvolution.apply(*leaves, (1, 1), (2, 2), tile)
    maps = maps.unflatten(1, (members, -1)).transpose(0, 1)
    maps = triton_elementwise.apply_fused_affine(
        maps, torch.empty(1, 96), torch.empty(1, 96), "silu"
    )
    maps.backward(maps)
    images, weight = empty(fit, members * 16, 14, 14), empty(members, 32, 16, 3, 3)
    leaves = images.requires_grad_(), weight.requires_grad_()
    maps = triton_convolution.FusedConvolution.apply(
        *leaves, empty(members, 32), (1, 1), 2, True, "medium"
    )
    maps.backward(maps)


def spilled_bytes(binary, folder):
    (folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "kernel.cubin"]
    usage = subprocess.check_output(command, cwd=folder, text=True)
    return sum(map(int, re.search(r"STACK:(\d+).* LOCAL:(\d+)", usage).groups()))


def test_no_kernel_spills_registers(built, tmp_path):
    build_loss(2, 1, 2, 128, 20, torch.float16, with_loss=False)
    build_loss(2, 1, 10, 128, 20)
    build_loss(2, 1, 51, 128, 20, with_loss=False)
    build_loss(2, 1, 128, 128, 20)
    build_loss(2, 1, 1000, 128, 20, torch.float32)
    build_adamw(2, 1, torch.float32)
    build_adamw(2, 10, torch.float16, guarded=True)
    build_adamw(2, 4096)
    assert [spilled_bytes(binary, tmp_path) for binary in built] == [0] * 8


def test_a_new_pack_or_batch_size_compiles_nothing(built):
    for sizes in (2, 1, 10, 128, 20), (1, 3, 16, 1, 0), (16, 16, 9, 0, 1), (7, 2, 10, 32, 32):
        build_loss(*sizes)
    for members, size in (2, 4096), (1, 64), (16, 784 * 128), (7, 1280):
        build_adamw(members, size)
    assert len({binary.hash for binary in built}) == 2


def test_the_layers_compile_once_and_spill_nothing(built, tmp_path):
    for sizes in (2, 128, 24), (1, 0, 2), (16, 5, 16):
        build_layers(*sizes)
    binaries = {binary.hash: binary for binary in built}.values()
    assert [spilled_bytes(binary, tmp_path) for binary in binaries] == [0] * 14
    assert max(binary.metadata.shared for binary in binaries) <= 99 << 10  # an RTX card's limit


def test_adamw_moves_sixteen_bytes_at_a_time_and_skips_shared_memory(built):
    build_adamw(2, 4096)
    ptx = built[0].asm["ptx"]
    assert len(re.findall(r"ld\.global\.v4\.b32", ptx)) == 3
    assert len(re.findall(r"st\.global\.v4\.b32", ptx)) == 3
    assert built[0].metadata.shared == 0


def test_a_warp_of_the_loss_reads_neighbouring_rows(built):
    build_loss(2, 1, 6, 128, 20, with_loss=False)
    assert set(re.findall(r"threadsPerWarp = \[(.*?)\]", built[0].asm["ttgir"])) == {"1, 32"}
    assert built[0].metadata.shared == 0


def test_a_node_where_triton_cannot_start_falls_back_with_a_warning(monkeypatch):
    def no_compiler():
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    driver = SimpleNamespace(get_current_target=no_compiler)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    logits = SimpleNamespace(is_cuda=True, dtype=torch.bfloat16, device="a card of this test")
    with pytest.warns(UserWarning, match="C compiler"):
        assert not triton_support.triton_takes(logits)
