# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ._launch import empty_for_tma, for_tma

CONFIGS = [
    {"rows": 128, "columns": 256, "stages": 3, "warps": 8, "resident": 1},
    {"rows": 128, "columns": 256, "stages": 4, "warps": 8, "resident": 1},
    {"rows": 128, "columns": 128, "stages": 4, "warps": 4, "resident": 1},
    {"rows": 64, "columns": 64, "stages": 4, "warps": 4, "resident": 3},
]
DEPTH = 64
BAND = 8  # Rows of tiles that advance together, and so share their columns of b in L2.


@triton.jit
def _origin(tile, m, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BAND: tl.constexpr):
    band_tiles = BAND * tl.cdiv(n, COLUMNS)
    first_row = tile // band_tiles * BAND
    height = min(tl.cdiv(m, ROWS) - first_row, BAND)
    within = tile % band_tiles
    return (first_row + within % height) * ROWS, within // height * COLUMNS


@triton.jit
def _load(matrix, row, column, TRANSPOSED: tl.constexpr):
    return matrix.load([column, row]).T if TRANSPOSED else matrix.load([row, column])


@triton.jit
def _gemm(
    a,
    b,
    out,
    m,
    n,
    k,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    PROGRAMS: tl.constexpr,
):
    tiles = tl.cdiv(m, ROWS) * tl.cdiv(n, COLUMNS)
    # A counter of its own frees the stores from the loads, which the pipeliner moves ahead.
    stored_tile = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
        i, j = _origin(tile, m, n, ROWS, COLUMNS, BAND)
        acc = tl.zeros([ROWS, COLUMNS], tl.float32)
        for step in range(tl.cdiv(k, DEPTH)):
            left = _load(a, i, step * DEPTH, A_TRANSPOSED)
            acc = tl.dot(left, _load(b, step * DEPTH, j, B_TRANSPOSED), acc)
        stored_tile += PROGRAMS
        i, j = _origin(stored_tile, m, n, ROWS, COLUMNS, BAND)
        # Storing by halves leaves shared memory for one more stage.
        halves = acc.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        out.store([i, j], halves[0].to(out.dtype))
        out.store([i, j + COLUMNS // 2], halves[1].to(out.dtype))


def _describe(matrix: torch.Tensor, rows: int, columns: int) -> tuple[TensorDescriptor, bool]:
    if matrix.stride(1) == 1:
        return TensorDescriptor.from_tensor(for_tma(matrix), [rows, columns]), False
    return TensorDescriptor.from_tensor(for_tma(matrix.T), [columns, rows]), True


def _multiprocessors(device: torch.device) -> int:
    is_gpu = device.type == "cuda"  # Triton's interpreter takes CPU tensors.
    return torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 2


def run(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    rows: int,
    columns: int,
    stages: int,
    warps: int,
    resident: int,
) -> torch.Tensor:
    (m, k), n = a.shape, b.size(1)
    out = empty_for_tma(a, m, n)
    left, a_transposed = _describe(a, rows, DEPTH)
    right, b_transposed = _describe(b, DEPTH, columns)
    tiles = triton.cdiv(m, rows) * triton.cdiv(n, columns)
    programs = resident * _multiprocessors(a.device)
    _gemm[(min(tiles, programs),)](
        *(left, right, TensorDescriptor.from_tensor(out, [rows, columns // 2]), m, n, k),
        *(a_transposed, b_transposed, rows, columns, DEPTH, BAND, programs),
        num_stages=stages,
        num_warps=warps,
    )
    return out.contiguous()
