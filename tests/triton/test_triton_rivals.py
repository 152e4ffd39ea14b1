"""The benchmark's Triton kernels pass its gate on our back ends, and on a GPU match Triton."""

import pytest
import torch

from deuteron.bench.accuracy import Gate
from deuteron.bench.catalog import Selection


def rival_of(case):
    return next((it for it in case.operator.implementations if it.name == "triton"), None)


CASES = [
    case
    for shapes in ("tiny", "aligned")
    for case in Selection("cuda", shapes, only=["triton"]).cases()
    if rival_of(case)
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_rival(case, backend, request):
    args = case.inputs(backend.device)
    gate = Gate(case.operator.reference(*args), case.variant.dtype)
    setup = list(rival_of(case).candidates("cuda").values())[-1]
    theirs = setup(args)() if backend.name == "cuda" else None
    launched = request.getfixturevalue("routed")
    ours = setup(args)()
    assert launched and gate.objection(ours) is None
    if theirs is not None:
        assert Gate(theirs.to(torch.float64), case.variant.dtype).objection(ours) is None
