"""Our own Triton rivals. Each module has `run(*inputs, **config)` and a short list `CONFIGS`."""
