"""One source file gives the same values under Helion and under Deuteron.

It needs a GPU and `pip install helion`.
"""

import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch

import deuteron

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("helion"), reason="Helion is not installed"),
    pytest.mark.filterwarnings("ignore::deuteron.KernelWarning"),
]

KERNELS = Path(__file__).with_name("shared_kernels.py")
NAMES = re.findall(r"^@case\(.*?^def (\w+)", KERNELS.read_text(), re.MULTILINE | re.DOTALL)


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.CASES


@pytest.fixture(scope="module")
def theirs():
    return load(KERNELS)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    text = KERNELS.read_text().replace("import helion\n", "import deuteron as helion\n")
    path = tmp_path_factory.mktemp("ported") / "ported_kernels.py"
    path.write_text(re.sub(r"^(import|from) helion\.", r"\1 deuteron.", text, flags=re.MULTILINE))
    return load(path)


def run(kernel, make_arguments):
    torch.manual_seed(0)
    with torch.device("cuda"):
        arguments = make_arguments()
    return kernel(*arguments)


@pytest.mark.parametrize("name", NAMES)
def test_both_give_the_same_values(ours, theirs, name):
    if "fp4" in name and torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("Helion unpacks FP4 with an instruction that came with Blackwell")
    (our_kernel, arguments, tolerance), (their_kernel, *_) = ours[name], theirs[name]
    assert isinstance(our_kernel, deuteron.Kernel)
    assert not isinstance(their_kernel, deuteron.Kernel)
    got, want = run(our_kernel, arguments), run(their_kernel, arguments)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
