"""What the benchmarks of waiting share."""
