import torch

from deuteron import ops

from ..accuracy import by_rows
from ..implementations import eager, ours, torch_compile, triton
from ..model import Args, Backward, Cost, Operator, Shape, Variant

SHAPES: dict[str, list[Shape]] = {
    "tiny": [(37,)],
    "aligned": [(272,)],
    "suite": [(2048,), (8192,), (16384,)],
    "sweep": [(2**i,) for i in range(11, 15)],
}


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    (s,) = shape
    w = torch.randint(-128, 128, [8, s, s], dtype=torch.int8)
    return w, torch.tensor([5, 2]), torch.randn(s, dtype=dtype)


def formula(w: torch.Tensor, idx: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return w[idx].to(x.dtype) @ x


def as_reduction(w: torch.Tensor, idx: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Inductor fuses this into one kernel, where it leaves a product to cuBLAS."""
    return (w[idx].float() * x.float()).sum(2).to(x.dtype)


def products(matrices: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch.stack([by_rows(lambda rows: rows.double() @ x.double(), m) for m in matrices])


def reference(w: torch.Tensor, idx: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return products(w[idx], x)


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    (s,) = shape
    return Cost(4 * s * s, 2 * s * s + 3 * s * dtype.itemsize)


def gradients(
    g: torch.Tensor, w: torch.Tensor, idx: torch.Tensor, x: torch.Tensor
) -> list[torch.Tensor]:
    return [g[:, :, None] * x, g.flatten() @ w[idx].to(x.dtype).flatten(0, 1)]


def gradients_as_reduction(
    g: torch.Tensor, w: torch.Tensor, idx: torch.Tensor, x: torch.Tensor
) -> list[torch.Tensor]:
    return [g[:, :, None] * x, (w[idx].float() * g[:, :, None].float()).sum((0, 1)).to(x.dtype)]


def backward_cost(shape: Shape, dtype: torch.dtype) -> Cost:
    (s,) = shape
    return Cost(6 * s * s, 2 * s * s + (2 * s * s + 4 * s) * dtype.itemsize)


FORWARD = Operator(
    name="gather_gemv",
    axes="S",
    variants=[Variant("", torch.bfloat16, SHAPES)],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.gather_gemv),
        eager(formula),
        torch_compile(as_reduction),
        triton("gather_gemv"),
    ],
    memory_bound=True,
    backward=Backward(
        (0, 2),
        backward_cost,
        lambda w, idx, x: (len(idx), w.size(1)),
        dequantised=lambda w, idx, x: (w[idx], idx, x),
        reference=lambda gathered, idx, x: products(gathered, x),
        explicit=[eager(gradients), torch_compile(gradients_as_reduction)],
    ),
)
