"""Speaker recognition algorithms on arrays. Uses only NumPy and SciPy, and performs no I/O."""
