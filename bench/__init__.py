"""Benchmarks. Every figure is compared with a baseline from the same run."""
