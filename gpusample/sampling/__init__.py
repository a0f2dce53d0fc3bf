"""Drawing samples into arrays, eagerly or through Dask."""
