"""PyTorch's autograd, `torch.func` and compilers reach the kernels, and give the answers of plain calls."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
from backends import require
from differentiable import EXTREMES, FUNCTIONS, SMOOTH, measure_case, norm_and_slope, rows
from references import MEASURES, close, soergel

import gpuprox as gp
from gpuprox._backends.fused import kernels
from gpuprox._backends.fused.operation import to_text
from gpuprox._backends.portable.evaluate import Evaluation

torch = require("torch")
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def leaves(*arrays, dtype=None):
    return [torch.tensor(array, dtype=dtype, requires_grad=True) for array in arrays]


def value_and_gradients(function, *tensors):
    value = function(*tensors)
    return [value.detach(), *torch.autograd.grad(value.sin().sum(), tensors)]


def all_close(got, expected):
    for one, other in zip(got, expected, strict=True):
        close(one.detach(), other.detach(), scale=100)


@pytest.fixture
def only_kernels(monkeypatch):
    monkeypatch.setattr(Evaluation, "output", lambda _: pytest.fail("array code ran in place of a kernel"))


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return lambda function, backend="aot_eager", **options: torch.compile(
        function, backend=backend, fullgraph=True, **options
    )


@pytest.mark.parametrize("name", SMOOTH)
def test_derivatives_of_every_measure(name, rng):
    function, arrays = measure_case(name, rng)
    assert torch.autograd.gradcheck(function, leaves(*arrays), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves(*arrays), fast_mode=True)


@pytest.mark.parametrize("name", [name for name in MEASURES if name not in SMOOTH])
def test_flat_measures_have_gradients_for_their_weights(name, rng):
    function, (x, y, w) = measure_case(name, rng)
    x, y = (torch.tensor(array if name == "spearman" else array.round()) for array in (x, y))
    assert torch.autograd.gradcheck(lambda w: function(x, y, w), leaves(w), check_forward_ad=True, fast_mode=True)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # of opcheck's own copies
@pytest.mark.parametrize("name", MEASURES)
def test_the_operator_of_every_measure(name, rng, spy):
    from gpuprox._backends import torch as backend

    function, arrays = measure_case(name, rng)
    runs = spy(backend, "_run")
    function(*leaves(*arrays))
    operation, tensors = runs[-1].arguments
    tensors = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
    checks = ["test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    torch.library.opcheck(torch.ops.gpuprox.run.default, (tensors, to_text(operation)), test_utils=checks)


@each_function
def test_derivatives_of_every_function(function):
    tensors = leaves(*rows(4, 5))
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, fast_mode=True)


@each_function
def test_gradients_come_from_kernels_and_values_keep_their_bits(function, only_kernels, spy):
    arrays, pulls = rows(4, 5), spy(kernels, "_backward")
    value, *_ = value_and_gradients(function, *leaves(*arrays))
    assert pulls and np.array_equal(value, function(*arrays))


@each_function
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_vmap_inside_and_outside_grad(function, axes, only_kernels):
    tensors = leaves(*(a if axis is None else np.stack([a, a**2]) for a, axis in zip(rows(4, 5), axes)))

    def looped(function):
        return lambda *all_: [function(*(t if axis is None else t[k] for t, axis in zip(all_, axes))) for k in (0, 1)]

    expected = value_and_gradients(lambda *both: torch.stack(looped(function)(*both)), *tensors)
    all_close(value_and_gradients(torch.vmap(function, axes), *tensors), expected)
    gradient = torch.func.grad(lambda x, y: function(x, y).sin().sum(), argnums=(0, 1))
    all_close(torch.vmap(gradient, axes)(*tensors), map(torch.stack, zip(*looped(gradient)(*tensors))))


def plain_minkowski(x, y, w=1, p=2):
    return (w * (x[:, None] - y).abs() ** p).sum(-1) ** (1 / p)


@pytest.mark.parametrize("p", [2.0, 2.7])
def test_parameters_and_weights_have_gradients_and_can_be_mapped(p):
    def ours(x, y, w, p):
        return gp.cdist(x, y, "minkowski", w=w, p=p)

    x, y, w, p = tensors = leaves(*rows(4, 5), [1, 2, 0.5], p, dtype=torch.float64)
    all_close(value_and_gradients(ours, *tensors), value_and_gradients(plain_minkowski, *tensors))
    assert torch.autograd.gradcheck(lambda p: ours(x, y, w, p), p, check_forward_ad=True)
    many = x, y, torch.stack([w, w**2]), torch.stack([p, p + 1])
    all_close(*(value_and_gradients(torch.vmap(f, (None, None, 0, 0)), *many) for f in (ours, plain_minkowski)))
    with pytest.raises(ValueError, match="p must be greater than 0"):
        ours(x, y, w, -p)
    with pytest.raises(TypeError, match="p is a torch array"):
        gp.cdist(*rows(4, 5), "minkowski", p=p)


@pytest.mark.parametrize("outer", ["jacfwd", "jacrev"])
@pytest.mark.parametrize("inner", ["jacfwd", "jacrev"])
def test_hessians_in_every_mode(outer, inner):
    x, y = map(torch.tensor, rows(2, 3))
    outer, inner = getattr(torch.func, outer), getattr(torch.func, inner)
    close(*(outer(inner(lambda x, f=f: f(x, y).sin().sum()))(x) for f in (gp.cdist, plain_minkowski)), scale=100)


def hessian_times_ones(function, x):
    (gradient,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)[0]


def test_second_derivatives_keep_to_memory(spy):
    (x,), blocks = leaves(*rows(24, width=8)), spy(Evaluation, "_terms")
    in_blocks = hessian_times_ones(lambda x: gp.pdist(x, memory=60_000), x)
    assert 0 < max(block.result.numel() for block in blocks) * 8 <= 60_000 / 12
    close(in_blocks, hessian_times_ones(gp.pdist, x), scale=100)


@pytest.mark.parametrize("name", ["euclidean", "chebyshev"])
def test_a_missing_row_spoils_no_second_derivative(name):
    (x,) = leaves([[1.0, 2], [2, 0.5], [np.nan, 0]])
    assert hessian_times_ones(lambda x: gp.cdist(x, name)[0, 1] ** 2, x).isfinite().all()


@pytest.mark.parametrize(("extreme", "options"), EXTREMES)
def test_overflow_is_repaired_in_every_mode(extreme, options, compiled):
    def function(x):
        return gp.pdist(x, **options)[0]

    (x,), (norm, slope) = leaves(extreme, dtype=torch.float32), norm_and_slope(extreme, options)
    for value in (function(x), compiled(function)(x), torch.vmap(function)(x[None])[0]):
        np.testing.assert_allclose(value.item(), norm, rtol=1e-5)
        close(torch.autograd.grad(value, x)[0][0], slope, "float32")
    close(torch.func.jacfwd(function)(x.detach())[0], slope, "float32")


@each_function
def test_compile_with_dynamic_shapes(function, compiled, only_kernels):
    program = compiled(function, dynamic=True)
    for counts, stance in (((4, 5), "default"), ((300, 700), "fail_on_recompile")):
        tensors = leaves(*rows(*counts))
        with torch.compiler.set_stance(stance):
            all_close(value_and_gradients(program, *tensors), value_and_gradients(function, *tensors))


def test_inductor_gives_no_warning(compiled):
    def function(x, y, w):
        return gp.knn(x, y, "cosine", k=2, w=w).distances

    tensors = leaves(*rows(4, 5), [1.0, 2, 3], dtype=torch.float64)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="torch")
        got = value_and_gradients(compiled(function, "inductor", dynamic=True), *tensors)
    all_close(got, value_and_gradients(function, *tensors))


def test_a_compiled_function_follows_its_arguments(compiled):
    x, y = map(torch.tensor, rows(4, 5))
    program = compiled(lambda metric, **options: gp.cdist(x, y, metric, **options))
    cases = [(soergel, {}), (gp.measures()["cityblock"], {}), ("mahalanobis", {})]
    for metric, options in [*cases, *(("minkowski", {"p": p}) for p in (1.5, 2.5, 3.5))]:
        close(program(metric, **options), gp.cdist(x, y, metric, **options), scale=100)


def test_other_calls_break_the_graph():
    torch.compiler.reset()
    x, y = map(torch.tensor, rows(4, 5))
    reference = gp.Reference(y, "seuclidean")

    def function(x):
        return reference.cdist(x)[:3, :3] + gp.correlation(x) + gp.radius_neighbors(x, radius=1).distances.sum()

    close(torch.compile(function, backend="aot_eager")(x), function(x))


class Distances(torch.nn.Module):
    def forward(self, x, y):
        return gp.cdist(x, y, soergel) + gp.knn(x, y, k=1).distances


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_for_fixed_sizes_needs_only_pytorch(strict):
    tensors = tuple(map(torch.tensor, rows(4, 5)))
    program = torch.export.export(Distances(), tensors, strict=strict)
    assert not any("gpuprox" in str(node.target) for node in program.graph.nodes)
    close(program.module()(*(2 * t for t in tensors)), Distances()(*(2 * t for t in tensors)))


def test_a_program_exported_for_any_size_runs_in_another_process(tmp_path):
    sizes = {"x": {0: torch.export.Dim("n", min=2)}, "y": None}
    program = torch.export.export(Distances(), tuple(map(torch.tensor, rows(4, 5))), dynamic_shapes=sizes)
    tensors = tuple(map(torch.tensor, rows(9, 5)))
    torch.export.save(program, tmp_path / "program.pt2")
    torch.save((tensors, Distances()(*tensors)), tmp_path / "case.pt")
    script = f"""
import torch, gpuprox.torch_operator
tensors, expected = torch.load({str(tmp_path / "case.pt")!r})
assert torch.equal(torch.export.load({str(tmp_path / "program.pt2")!r}).module()(*tensors), expected)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="newer versions of PyTorch have dropped it")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@each_function
def test_jit_trace_records_the_operation(function):
    traced, tensors = torch.jit.trace(function, tuple(map(torch.tensor, rows(4, 5)))), leaves(*rows(6, 7))
    all_close(value_and_gradients(traced, *tensors), value_and_gradients(function, *tensors))


def test_make_fx_records_the_operation():
    from torch.fx.experimental.proxy_tensor import make_fx

    x, y = map(torch.tensor, rows(4, 5))
    close(make_fx(FUNCTIONS["similarity"])(x, y)(x + 1, y), gp.similarity(x + 1, y))


def test_a_subclass_with_no_memory_uses_its_own_operations():
    from torch.testing._internal.two_tensor import TwoTensor

    first, second = map(torch.tensor, rows(4, 4))
    got = gp.pdist(TwoTensor(first, second), "cityblock")
    all_close((got.a, got.b), (gp.pdist(first, "cityblock"), gp.pdist(second, "cityblock")))


def test_constants_and_statistics_inside_transforms():
    x, y = map(torch.tensor, rows(4, 5))
    close(torch.func.grad(lambda s: s * gp.pdist(x).sum())(x[0, 0]), gp.pdist(x).sum())
    close(torch.func.functionalize(gp.pdist)(x), gp.pdist(x))
    close(torch.vmap(gp.correlation)(torch.stack([y, y**2]))[1], np.corrcoef(y.T**2))


def test_vmap_inside_vmap(rng):
    x = torch.tensor(rng.normal(size=(2, 4, 5, 3)))
    close(torch.vmap(torch.vmap(gp.pdist, in_dims=1))(x), gp.pdist(x.transpose(1, 2)))


def test_enable_grad_inside_inference_mode():
    (x,) = leaves([[0.0, 0], [3, 4]])
    with torch.inference_mode(), torch.enable_grad():
        assert gp.pdist(x).tolist() == [5]


@pytest.mark.parametrize("transform", [lambda function: function, torch.vmap], ids=["plain", "vmap"])
def test_a_reference_that_was_made_in_inference_mode(transform):
    (x,) = leaves([[3.0, 4]], dtype=torch.float64)
    with torch.inference_mode():
        y = torch.zeros(1, 2, dtype=torch.float64)
    transform(lambda x: gp.cdist(x, y))(x).sum().backward()
    close(x.grad, [[0.6, 0.8]])


def test_autograd_notices_a_write_to_out():
    x, y = map(torch.tensor, rows(4, 5))
    out, (scale,) = gp.cdist(x, y), leaves(2.0)
    loss = (out * scale).sum()
    gp.cdist(x + 1, y, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_result_may_be_written_to_before_the_backward_pass(compiled):
    def loss(x, write):
        return write(gp.cdist(x), 2).sin().sum()

    (x,) = leaves(*rows(4))
    expected = torch.autograd.grad(loss(x, torch.mul), x)
    all_close(torch.autograd.grad(loss(x, torch.Tensor.mul_), x), expected)
    all_close([torch.func.grad(loss)(x, torch.Tensor.mul_)], expected)
    all_close(torch.autograd.grad(compiled(lambda x: gp.cdist(x).mul_(2).sin().sum())(x), x), expected)
    all_close(torch.autograd.grad(compiled(lambda x: gp.cdist(x))(x).mul_(2).sin().sum(), x), expected)


def test_a_differentiable_search_holds_no_matrix(spy):
    from gpuprox._backends import torch as backend

    (x,), runs = leaves(*rows(200)), spy(backend, "_run")
    found = gp.knn(x, k=2)
    found.distances.sum().backward()
    assert max(tensor.numel() for run in runs for tensor in run.result) == 200 * 2 * 3
    assert np.array_equal(found.indices, gp.knn(x.detach(), k=2).indices)


def test_empty_places_in_a_search_have_no_gradient():
    (x,) = leaves([[0.0, 0], [3, 4], [np.nan, 0]])
    found = gp.knn(x, k=2)
    assert found.indices.tolist() == [[1, -1], [0, -1], [-1, -1]]
    found.distances[found.valid].sum().backward()
    close(x.grad, [[-1.2, -1.6], [1.2, 1.6], [0, 0]], "float32")


@pytest.mark.gpu
@each_function
def test_gpu_tensors_use_the_cuda_kernels_on_pytorchs_stream(function, simulator, monkeypatch, spy):
    from simulated_torch import SimulatedTorch

    from gpuprox._backends import torch as backend

    runs = spy(backend, "_run")
    value_and_gradients(function, *leaves(*rows(4, 5)))
    on_cpu, gpu = list(runs), SimulatedTorch(monkeypatch)
    for run in on_cpu:
        operation, tensors = run.arguments
        results = backend._run(operation, [gpu.asarray(tensor.numpy(force=True)) for tensor in tensors])
        assert all(map(gpu.owns, results))
        for got, expected in zip(results, run.result):
            close(gpu.download(got), expected.detach(), scale=100)
