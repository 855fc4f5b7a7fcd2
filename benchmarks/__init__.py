"""The benchmarks of docs/benchmarks. Run each with `python -m benchmarks.NAME`."""
