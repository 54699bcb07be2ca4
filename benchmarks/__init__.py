"""Speed, memory and fault-tolerance benchmarks, measured on whole processes. See docs/speed.md."""
