//! The `gpu` target: generated HIP C++, compiled by hipRTC on AMD and NVRTC on NVIDIA.
