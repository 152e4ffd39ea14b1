import torch

# What an operator that computes in float32 accepts: float64 would silently lose its precision.
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
