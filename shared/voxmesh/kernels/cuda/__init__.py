"""The CUDA back end: cuBLAS, and Triton kernels in fused/."""
