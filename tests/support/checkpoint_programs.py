"""Small programs that define `f`, and optionally `distribution` and `args`.

`$K` is replaced by 2 or 3. No value of f depends on it, so only the digest can distinguish them.

`python checkpoint_programs.py DIRECTORY` runs `PORTABLE` with a checkpoint in that directory.
"""

import itertools
import linecache
import sys
import textwrap
from pathlib import Path

import gpusample as gs

PRELUDE = """
import collections, dataclasses, enum, fractions, functools, itertools, logging, operator
import sys, threading, time, types
import numpy as np
from scipy import interpolate, special, stats
import gpusample as gs
"""

CODE_AND_DATA = {
    "constant": "f = lambda d: d.z > $K",
    "operator": "f = [lambda d: d.z > 2, lambda d: d.z >= 2][$K - 2]",
    "attribute": "f = [lambda d: d.z > 2, lambda d: d.x > 2][$K - 2]",
    "global": "k = $K\nf = lambda d: d.z > k",
    "global in a generator": "k = $K\nf = lambda d: sum(1.0 * (x > k) for x in d)",
    "swapped globals": "a, b = $K, 5 - $K\nf = lambda d: (d.z > a) & (d.x > b)",
    "closure": "f = (lambda k: lambda d: d.z > k)($K)",
    "default": "f = lambda d, k=$K: d.z > k",
    "keyword default": "f = lambda d, *, k=$K: d.z > k",
    "string": "k = '$K'\nf = lambda d: d.z > int(k)",
    "huge integer": "k = $K * 10**5000\nf = lambda d: d.z > k % 7 + 2",
    "fraction": "k = fractions.Fraction($K)\nf = lambda d: d.z > float(k)",
    "containers": "p = [{'k': ({$K, 9},)}]\nf = lambda d: d.z > min(next(iter(p))['k'][0])",
    "hash order": "p = {x: $K for x in {*'abcdef'}}\nf = lambda d: d.z > len(p) + ('a' in {*p})",
    "cyclic list": "p = [$K]\np.append(p)\nf = lambda d: d.z > len(p)",
    "deep list": "p = functools.reduce(lambda x, _: [x], range(3000), $K)\nf = lambda d: len(p)",
    "helper": "g = lambda x: x > $K\nf = lambda d: g(d.z)",
    "recursion": """
        def even(x, n): return odd(x, n - 1) if n else x > 2
        def odd(x, n): return even(x, n - 1) if n else x > $K
        f = lambda d: even(d.z, 3)
    """,
    "parameter names": """
        g = [lambda a, b: a > b, lambda b, a: b > a][$K - 2]
        f = lambda d: 0 * g(a=d.z, b=2)
    """,
    "module attribute": """
        config = types.ModuleType('config')
        config.k, config.started = $K, time.time()
        f = lambda d: d.z > config.k
    """,
    "namespace": """
        options = types.SimpleNamespace(k=$K, started=time.time())
        f = lambda d: d.z > options.k
    """,
    "dict entry": "p = {'k': $K, 'started': time.time()}\nf = lambda d: d.z > p['k']",
    "function attribute": "def g(): pass\ng.k = $K\nf = lambda d: d.z > vars(g)['k']",
    "eval": "k, text = $K, 'd.z > k'\nf = lambda d: eval(text)",
    "globals": "k = $K\nf = lambda d: d.z > globals()['k']",
    "local import": """
        def f2(d):
            from math import e, pi
            return (d.z > e) & (d.x > pi)
        def f3(d):
            from math import e, pi
            return (d.z > pi) & (d.x > e)
        f = f$K
    """,
    "thread subclass": """
        class Worker(threading.Thread):
            k = $K
            def evaluate(self, d): return d.z > self.k
        f = Worker().evaluate
    """,
    "library function": "g = [special.j0, special.j1][$K - 2]\nf = lambda d: g(d.z) > 2",
    "library method": "g = {'k': $K}.get\nf = lambda d: d.z > g('k')",
    "library object": "g = operator.itemgetter($K)\nf = lambda d: d.z > g(range(9))",
    "partial": "f = functools.partial(lambda k, d: d.z > k, $K)",
    "partial keyword": "f = functools.partial(lambda d, k: d.z > k, k=$K)",
    "bound method": """
        class Model:
            def __init__(self, k): self.k, self.started = k, time.time()
            @property
            def limit(self): return self.k
            def evaluate(self, d): return d.z > self.limit
        f = Model($K).evaluate
    """,
    "callable object": """
        class Base:
            __slots__ = ('k',)
            def __call__(self, d): return d.z > self.k
        class Model(Base):
            def __call__(self, d): return super().__call__(d)
        f = Model()
        f.k = $K
    """,
    "class attribute": """
        class Model:
            k = $K
            @classmethod
            def evaluate(cls, d): return d.z > cls.k
        f = lambda d: Model().evaluate(d)
    """,
    "dataclass": """
        @dataclasses.dataclass(frozen=True, order=True)
        class Options:
            k: float
            names: list = dataclasses.field(default_factory=list)
        f, args = lambda d, options: d.z > options.k, (Options($K),)
    """,
    "named tuple": """
        f, args = lambda d, p: d.z > p.k, (collections.namedtuple('P', 'k')($K),)
    """,
    "enum": """
        class Level(enum.Enum):
            LOW, HIGH = 2, 3
        f, args = lambda d, level: d.z > level.value, (Level($K),)
    """,
    "decorator": """
        def wrap(g):
            @functools.wraps(g)
            def wrapper(*arguments): return g(*arguments)
            return wrapper
        @wrap
        def f(d): return d.z > $K
    """,
    "lru_cache": "g = functools.lru_cache(lambda: $K)\nf = lambda d: d.z > g()",
    "vectorize": "g = np.vectorize(lambda z: z > $K)\nf = lambda d: g(d.z)",
    "frompyfunc": "g = np.frompyfunc(lambda z: z > $K, 1, 1)\nf = lambda d: g(d.z).astype(float)",
    "array": "a = np.ones(10**6)\na[54321] = $K\nf = lambda d: d.z > a[0]",
    "array shape": "a = np.ones(6).reshape($K, -1)\nf = lambda d: d.z > a.sum()",
    "masked array": "a = np.ma.masked_equal([2, 3], $K)\nf = lambda d: d.z > a.sum()",
    "record array": "a = np.array([(1, $K)], 'i1,O')\nf = lambda d: d.z > a[0][1]",
    "table": "t = gs.Table([1.0, $K])\nf = lambda d: d.z > t[0]",
    "vector": "v = gs.Vec3(0, 0, $K)\nf = lambda d: d.z > v.z",
    "scalar argument": "f, args = lambda d, k: d.z > k, ($K,)",
    "function argument": "f, args = lambda d, g: g(d.z), (lambda z: z > $K,)",
    "batched argument": "f, args = lambda d, k: d.z > k, ([2, $K],)",
    "captured distribution": "p = gs.GGX($K)\nf = lambda d: p.pdf(d) < 0",
    "captured method": "g = gs.Mixture([gs.GGX($K)]).pdf\nf = lambda d: g(d) < 0",
    "axial": "f, distribution = lambda d: 1.0, gs.Axial(lambda t: 1 + (t < $K) * 1e-5)",
    "captured axial": "p = gs.Axial(lambda t: $K + t)\nf = lambda d: p.pdf(d) < 0",
    "axial in a mixture": """
        f, distribution = lambda d: 1.0, gs.Mixture([gs.Axial(lambda t: $K + t), gs.GGX(1)])
    """,
    "user's distribution": """
        class Cap(gs.AxialLaw):
            def __init__(self, height):
                self.parameter('height', height)
                self._limit = $K
                super().__init__(axis=(0, 1, 1))
            def inverse(self, u): return gs.Polar(versine=np.minimum(self.height * u, self._limit))
            def profile(self, angle): return 1 / (2 * np.pi * self.height)
        f, distribution = lambda d: d.z, Cap([0.5, 1])
    """,
    "control flow": """
        k = $K
        def f(d):
            def clamp(x: float, low=-1.0) -> float: return np.maximum(x, low)
            total = 0.5
            for x, y in zip((1.5, 2.5), [-1, 2][:2]):
                try:
                    with np.errstate(all='ignore'):
                        total = total - clamp(d.x * x, low=y) ** 2
                except ValueError as error:
                    raise RuntimeError(f'{x:.2f} failed') from error
            return total * 0 + (d.z > (k if 0 < k < 9 else -k))
    """,
}

#: Each of these changes its own state whenever it runs.
SIDE_EFFECTS = {
    "log": "log, k = [], $K\ndef f(d):\n log.append(d.z)\n return d.z > k + len(log) * 0",
    "global counter": "calls, k = 0, $K\ndef f(d):\n global calls\n calls += 1\n return d.z > k",
    "nonlocal counter": """
        def make(k, calls=0):
            def f(d):
                nonlocal calls
                calls = calls + 1
                if calls == 10**6: raise KeyboardInterrupt
                return d.z > k
            return f
        f = make($K)
    """,
    "counter beside data": """
        p = {'calls': 0, 'k': $K}
        def f(d):
            p['calls'] += 1
            return d.z > p.get('k')
    """,
    "counter in an array": """
        calls, k = np.zeros(1), $K
        def f(d):
            calls[0] += 1
            return d.z > k
    """,
    "counter in a helper": """
        calls, k = [0], $K
        def count(): calls[0] += 1
        def f(d):
            limit = k + 0 * sum(calls)
            count()
            return d.z > limit
    """,
    "counter attribute": """
        class Model:
            calls, k = 0, $K
            def __call__(self, d):
                self.calls += 1
                self.last = time.time()
                return d.z > self.k
        model = Model()
        f = lambda d: model(d)
    """,
    "log argument": """
        def f(d, log, k):
            log.append(1)
            return d.z > k
        args = (collections.deque(), $K)
    """,
    "log callback": "record, k = [].append, $K\nf = lambda d: record(1) or d.z > k",
    "counter argument": """
        class Counter:
            calls, k = 0, $K
            def increment(self): self.calls += 1
        f, args = lambda d, counter: counter.increment() or d.z > counter.k, (Counter(),)
    """,
    "log default": "def f(d, log=[], k=$K):\n log.append(1)\n return d.z > k",
    "cache": "cache, k = {}, $K\ndef f(d):\n cache[len(cache)] = 1\n return d.z > k",
    "lazy default": """
        k = $K
        def f(d):
            global k
            if k is None: k = 2
            return d.z > k
    """,
    "cached property": """
        class Model:
            @functools.cached_property
            def k(self): return $K
        f, args = lambda d, model: d.z > model.k, (Model(),)
    """,
    "uncalled setter": """
        k = $K
        class Model:
            def configure(self, value):
                global k
                k = value
        f, args = lambda d, model: d.z > k, (Model(),)
    """,
    "appending to a copy": """
        def f(d, limits=[$K]):
            limits = list(limits)
            limits.append(9)
            return d.z > min(limits)
    """,
    "handles": """
        lock, logger, output, k = threading.Lock(), logging.getLogger('job'), sys.stderr, $K
        counter, sampler = itertools.count(), gs.Sampler(device='cpu')
        def f(d):
            with lock:
                logger.debug('%s', next(counter))
                output.flush()
            return sampler.xp.sqrt(d.z * d.z) > k
    """,
}

#: Only a run of f shows these writes.
INDIRECT_WRITES = {
    "log through a helper": """
        log, k = [], $K
        def record(entries): entries.append(1)
        f = lambda d: record(log) or d.z > k
    """,
    "counters through a helper": """
        class Model:
            total = 0
            def __init__(self): self.calls, self.k = 0, $K
            def __call__(self, d): return count(self, statistics) or d.z > self.k
        def count(model, statistics):
            model.calls += 1
            type(model).total += 1
            statistics['seconds'] += time.time()
        f, statistics = Model(), {'seconds': 0.0}
    """,
}

#: Each of these overwrites an input with an equivalent value, so the input must still count.
CONVERSIONS = {
    "converted attribute": """
        class Sky:
            def __call__(self, d):
                self.k = np.asarray(self.k, float)
                return d.z > self.k
        f = Sky()
        f.k = $K
    """,
    "converted through a local": """
        class Sky:
            def evaluate(self, d):
                limit = np.asarray(self.k, d.z.dtype)
                self.k = limit
                return d.z > limit
        sky = Sky()
        sky.k, f = $K, sky.evaluate
    """,
    "converted by a method": """
        class Sky:
            def get_limit(self): return float(self.k)
            def __call__(self, d):
                self.k = self.get_limit()
                return d.z > self.k
        f = Sky()
        f.k = $K
    """,
    "converted globals": """
        j, k = 5, [$K]
        def f(d):
            global j, k
            j, k = float(j), tuple(k)
            return d.z > j * k[0]
    """,
    "converted entry": """
        p = {'k': $K}
        def f(d):
            if not isinstance(p['k'], float): p['k'] = float(p['k'])
            return d.z > p['k']
    """,
    "converted by adding zero": """
        k = $K
        def f(d):
            global k
            k = k + 0.0
            return d.z > k
    """,
    "array with one assigned element": """
        p = np.array([0.0, $K])
        def f(d):
            p[0] = np.asarray(d.z)[0]
            return d.z > p[1]
    """,
    "counter that resembles a conversion": """
        calls, k = np.zeros(1), $K
        def f(d):
            global calls
            calls = np.add(calls, 1)
            return d.z > k
    """,
}

#: Each of these writes values that depend on the samples.
ARRAY_WRITES = {
    "histogram": """
        histogram, k = np.zeros(4), $K
        def f(d):
            np.add.at(histogram, (np.asarray(d.z) * 1.99 + 2).astype(int), 1)
            return d.z > k
    """,
    "histogram of rare events": """
        hits, k = np.zeros(1, int), $K
        def f(d):
            np.add.at(hits, np.flatnonzero(np.asarray(d.z) > 0.9999) * 0, 1)
            return d.z > k
    """,
    "scratch output": """
        scratch, k = np.empty(2**17), $K
        def f(d):
            z = np.asarray(d.z)
            return np.square(z, out=scratch[: len(z)]) > k
    """,
    "scratch slice": """
        scratch, k = {'z': np.empty(2**17)}, $K
        def f(d):
            scratch['z'][: len(d.z)] = d.z
            return d.z > k
    """,
    "running maximum": """
        peak, k = 0.0, $K
        def f(d):
            global peak
            peak = max(peak, np.asarray(d.z).max())
            return d.z > k
    """,
}

#: Their identity includes a library's private state, which may change with its version.
LIBRARY_OBJECTS = {
    "spline": "g = interpolate.CubicSpline([-1, 0, 1], [0, 1, $K])\nf = lambda d: g(d.z) > 9",
    "interp1d": "g = interpolate.interp1d([-1, 1], [0, $K])\nf = lambda d: g(d.z) > 9",
    "grid interpolator": """
        g = interpolate.RegularGridInterpolator([[-1, 1]], np.array([0.0, $K]))
        f = lambda d: g(d.array[:, 2:]) > 9
    """,
    "frozen distribution": "p = stats.norm($K)\nnp.random.rand()\nf = lambda d: p.pdf(d.z) > 9",
    "torch module": """
        import torch
        class Model(torch.nn.Module):
            calls = 0
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.Sequential(torch.nn.Linear(3, 1, bias=False))
                torch.nn.init.constant_(self.layers[0].weight, $K)
            def forward(self, x):
                self.calls += 1
                return self.layers(x)[:, 0].tanh()
        model = Model()
        f = lambda d: model(torch.tensor(d.array, dtype=torch.float32)) > 2
    """,
    "torchscript": """
        import torch
        model = torch.jit.trace(torch.nn.Sequential(torch.nn.Threshold($K, 0.0)), torch.ones(2))
        f = lambda d: model(torch.tensor(np.asarray(d.z)))
    """,
    "torch bfloat16": """
        import torch
        k = torch.tensor([$K], dtype=torch.bfloat16)
        f = lambda d: d.z > k.item()
    """,
    "jax jit": """
        import jax
        k = jax.numpy.array([$K])
        g = jax.jit(jax.vmap(lambda z: z > k[0]))
        f = lambda d: g(np.asarray(d.z))
    """,
    "astropy quantity": """
        import astropy.units
        k = 2 * [astropy.units.m, astropy.units.km][$K - 2]
        f = lambda d: d.z > k.si.value
    """,
}

PORTABLE = CODE_AND_DATA | SIDE_EFFECTS
_CELL_INDICES = itertools.count()


def load_program(source, k=2, has_source=True):
    """Execute a program as a notebook executes a cell, and return its globals."""
    source = PRELUDE + textwrap.dedent(source).replace("$K", str(k))
    filename = f"<cell {next(_CELL_INDICES)}>"
    if has_source:
        linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    namespace = {"__name__": "__main__"}
    exec(compile(source, filename, "exec"), namespace)
    return namespace


def run_program(namespace, path, device="numpy"):
    distribution, args = (
        namespace.get("distribution", gs.UniformSphere()),
        namespace.get("args", ()),
    )
    sampler = gs.Sampler(1, device=device)
    return sampler.mean(namespace["f"], distribution, 100, args=args, checkpoint=path)


def run_portable_programs(path, has_source=True):
    """Run one job whose integrand refers to everything in `PORTABLE`."""
    programs = [load_program(source, 2, has_source) for source in PORTABLE.values()]
    objects = [[x.get(name) for name in ("f", "distribution", "args")] for x in programs]
    return run_program({"f": lambda d: d.z * len(objects)}, path)


if __name__ == "__main__":
    run_portable_programs(Path(sys.argv[1], "programs.json"))
