"""The CUDA back end. backend.py picks among cuBLAS and the Triton kernels in fused/, and trials.py checks those."""
