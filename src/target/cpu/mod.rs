//! The `cpu` target: SIMD kernels chosen at run time, on a pool of threads.
