"""The same work in other libraries, written as efficiently as each allows.

Each `make_*_sampler` takes a distribution's `name`, `n`, `dtype` and, in `drjit_peer`, optional
per-sample `normals`. It returns a job that draws the uniforms, maps them and returns the samples,
or None if the library does not support the case. The job of a `make_*_integrator` returns a mean.
"""
