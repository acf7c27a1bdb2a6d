"""Benchmarks: `asv run` tracks the `bench_*` modules, and `python -m asv_benches.compare` races other libraries."""
