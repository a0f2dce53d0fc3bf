"""PyTorch on a GPU, eager and under `torch.compile`. Beside the emulator it runs on the CPU."""

from benchmarks.peers.formulas import apply_to_columns, compute_components, count_draws
from benchmarks.workload import EMULATED

_DEVICE = "cpu" if EMULATED else "cuda"
#: On the CPU Inductor takes most of a minute, so there a function is only traced.
_COMPILER = "eager" if EMULATED else "inductor"


def _compile_function(function):
    import torch

    # The rows share code objects, and Dynamo compiles only 8 variants of each.
    torch.compiler.reset()
    return torch.compile(function, backend=_COMPILER, fullgraph=True, dynamic=False)


def make_torch_sampler(name, n, dtype, is_compiled):
    import torch

    options = {"dtype": getattr(torch, dtype), "device": _DEVICE}

    def draw_samples():
        u = [torch.rand(n, **options) for _ in range(count_draws(name))]
        return torch.stack(compute_components(torch, name, u), -1)

    if is_compiled:
        return _compile_function(draw_samples)
    if name in ("sphere", "rotation"):  # This takes fewer passes over memory.
        shape = (n, 3 if name == "sphere" else 4)
        return lambda: torch.nn.functional.normalize(torch.randn(shape, **options), dim=-1)
    return draw_samples


def make_compiled_integrator(f, name, n, dtype):
    import torch

    options = {"dtype": getattr(torch, dtype), "device": _DEVICE}
    compute_mean = _compile_function(
        lambda: f(torch, name, [torch.rand(n, **options) for _ in range(2)]).mean()
    )
    return lambda: float(compute_mean())


def make_compiled_function(formula, *arrays):
    """Return a job that applies `formula` to the columns of the CuPy `arrays`."""
    import torch

    tensors = [torch.from_dlpack(array.get() if EMULATED else array) for array in arrays]
    function = _compile_function(lambda *inputs: apply_to_columns(torch, formula, *inputs))
    return lambda: function(*tensors)
