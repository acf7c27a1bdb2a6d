"""fastopt beside other libraries, to the same accuracy. docs/benchmarks.md gives the method."""
