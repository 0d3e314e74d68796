"""Latency, throughput and serving benchmarks of a checkpoint."""
