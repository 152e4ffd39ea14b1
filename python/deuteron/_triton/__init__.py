"""Triton interop. Only `adapter` imports Triton, and only when Triton code is met."""
