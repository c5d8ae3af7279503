# Dr. Kernel: correct x (1 + min(speedup, 3) + the share of GPU time in the answer's own kernels).
preset: drkernel
