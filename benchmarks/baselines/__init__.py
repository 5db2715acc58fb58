"""Reference implementations on stock libraries, which the benchmarks compare kgen against."""
