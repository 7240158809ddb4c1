"""The CPU back end: C kernels in csrc/, called through ctypes."""
