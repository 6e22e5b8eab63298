"""Everything that differs between Metal, CUDA and the CPU."""
