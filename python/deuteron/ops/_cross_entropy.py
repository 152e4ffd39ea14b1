import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS


@deuteron.kernel
def cross_entropy(
    logits: torch.Tensor, target: torch.Tensor, ignore_index: int = -100
) -> torch.Tensor:
    """Returns the mean cross entropy of `logits` [R, V] and labels `target` [R], in float32.

    Rows labelled `ignore_index` do not count. The loss is NaN if no row counts, or if any other
    label lies outside [0, V).
    """
    assert logits.dim() == 2, f"logits must be a matrix, not of shape {logits.shape}"
    r, v = logits.size()
    assert target.dim() == 1 and target.size(0) == r, f"target must be [{r}], not {target.shape}"
    assert logits.dtype in FLOATS, (
        f"logits must be float16, bfloat16 or float32, not {logits.dtype}"
    )
    assert target.dtype == torch.int64 or target.dtype == torch.int32, (
        f"target must be int64 or int32, not {target.dtype}"
    )
    losses = torch.empty([r, 1], dtype=torch.float32, device=logits.device)
    for rows in dl.tile(r):
        label = target[rows][:, None]
        is_class = (label >= 0) & (label < v)
        chosen = dl.load(logits, [rows.index[:, None], label], extra_mask=is_class).float()
        values = logits[rows, :].float()
        top = values.amax(1, keepdim=True)
        total = torch.exp(values - top).sum(1, keepdim=True)
        loss = torch.where(is_class, top - chosen + torch.log(total), float("nan"))
        losses[rows, :] = torch.where(label == ignore_index, 0.0, loss)
    # A host statement between two loops makes them two launches, in order.
    mean = losses.new_empty([])
    for _ in dl.grid(1):
        counted = (target[:] != ignore_index).float().sum(0)
        dl.store(mean, [], losses[:, 0].sum(0) / counted)
    return mean
