"""Files of TTIR, in the syntaxes of two releases. syntax_kernels.py has their Python."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import deuteron
from deuteron.cli import main

FIXTURES = Path(__file__).parent / "fixtures"
RELEASES = ["3.6", "3.9"]


def arithmetic(x):
    a = torch.cat([x[:14], x.new_full([2], -1.5)])
    n = (a * 9).int()
    u = n.long() % 2**32
    towards_zero = (a.view(torch.int32) & -(2**16)).view(torch.float32)
    rows = (
        a + a.clamp(max=0.1) - a.fmod(0.75),
        a.exp() + a.exp2() + a.sin() * a.cos() + a.erf() + a.floor() + a.ceil(),
        a.abs().log() + (a * a).log2() + a.abs() + 1 / a.abs() + a * a + a,
        a.abs() + a / 3 + a.clamp(-0.5, 0.5) + a.tanh(),
        n.div(4, rounding_mode="trunc")
        + n.fmod(4)
        + (n >> 1)
        + 4 * n
        + (n & 5)
        + (n | 2)
        + (n ^ 3)
        + n.abs(),
        u // 7 % 5 + 2 * (u >> 28) + u.clamp(max=3) + u.clamp(min=1) % 2,
        a.to(torch.float8_e4m3fn).float() + towards_zero,
        a.view(torch.int32) >> 23,
        torch.where(u > 5, n, n >= 0),
    )
    return torch.cat(rows)


def tiles(x):
    a = x.view(16, 16)
    row = (a @ a.T).sum(1)
    decayed = [sum(row[j] / 2 ** (i - j) for j in range(i + 1)) for i in range(16)]
    rows = (
        row,
        a.argmax(0),
        torch.stack(decayed),
        a.amax(1).flip(0).cumsum(0).flip(0),
        a.sum(0).view(8, 2).flip(1).flatten(),
        row.flip(0),
        torch.bincount(torch.arange(16) // 3, minlength=16),
        torch.stack([2 * row.sum(), x[0]]),
    )
    return torch.cat(rows)


def control(x):
    total = (x[:16].view(4, 4).sum(1).clamp(min=0) * torch.tensor([3, 2, 1, 0])).sum()
    return torch.tensor([total + 4, 0, 0, 4 - total, total + 4])


def memory(x):
    a = x.view(16, 16)
    target = torch.cat([a[8:12], torch.zeros(2, 16)])
    target[2:] += a[:4]
    pairs = torch.cat([x[:15], torch.zeros(1)]).view(8, 2).sum(1)
    return torch.cat([target.flatten(), pairs, torch.tensor([x[0].clamp(min=0), 2, 1, x[2]])])


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("reference", [arithmetic, tiles, control, memory])
def test_a_fixture_gives_its_values(randn, release, reference):
    x = randn(256)
    expected = reference(x.cpu())
    out = x.new_zeros(len(expected))
    kernel = deuteron.from_triton(FIXTURES / release / f"{reference.__name__}.ttir")
    kernel[(4 if reference is control else 1,)](x, out=out)
    assert_close(out.cpu(), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("release", RELEASES)
def test_prints_and_assertions(randn, release, capfd):
    launch = deuteron.from_triton(FIXTURES / release / "debugging.ttir")[(1,)]
    x, out = randn(2).fill_(1.5), randn(2)
    launch(x, out)
    assert out.equal(x) and capfd.readouterr().out.count("two values: 1.5") == 2
    with pytest.raises(AssertionError, match='a "NaN"'):
        launch(x * torch.nan, out)
    assert out.equal(x)


@pytest.mark.parametrize("release", RELEASES)
def test_assembly_needs_a_gpu(randn, backend, release):
    kernel = deuteron.from_triton(FIXTURES / release / "assembly.ttir")
    x, out = randn(16), randn(16)
    assert "neg.f32" in kernel.bind((1,), x, out).to_code("ptx", "sm_90a")
    if backend.name == "cuda":
        kernel[(1,)](x, out)
        assert out.equal(-x)
    else:
        with pytest.raises(deuteron.Error, match="assembly"):
            kernel[(1,)](x, out)


def refusal(tmp_path, text):
    path = tmp_path / "kernel.ttir"
    path.write_text(text)
    with pytest.raises(deuteron.Error) as caught:
        deuteron.from_triton(path)[(1,)](torch.zeros(256), torch.zeros(256))
    assert caught.value.file == str(path) and "help:" in str(caught.value)
    return caught.value


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    ("name", "old", "new", "code", "words"),
    [
        ("arithmetic", "math.erf", "math.erfinv", "unsupported", "op 'math.erfinv'"),
        ("arithmetic", "__nv_tanhf", "__nv_j0f", "unsupported", "function '__nv_j0f'"),
        ("arithmetic", "xf8E4M3FN>", "xf8E4M3FNUZ>", "unsupported", "type f8E4M3FNUZ"),
        ("arithmetic", "arith.mulf", "arith.muli", "type", r"cannot take \(tensor<16xf32>"),
        ("arithmetic", "tensor<16xf32> to", "tensor<16xf16> to", "type", "says tensor<16xf16>"),
        ("arithmetic", "end = 16", "end = 8", "type", "cannot make tensor<16xi32>"),
        ("arithmetic", "dense<14>", "dense<1.5>", "type", "1.5 is no value"),
        ("arithmetic", "math.exp %", "math.exp %missing", "name", "%missing.* is not defined"),
        ("arithmetic", "tensor<16xi32>", "tensor<15xi32>", "shape", "does not allow"),
        ("tiles", "array<i32: 1, 0>", "array<i32: 1, 1>", "type", "tt.trans"),
        ("tiles", "<{axis = 1", "<{axis = 2", "type", "'axis', from 0 to 1"),
        ("control", "tt.call @", "tt.call @other", "name", "has no function other"),
        ("control", "-> (f32, !tt.ptr<f32>)", "-> (i32, !tt.ptr<f32>)", "type", "yields must be"),
        ("memory", "tt.atomic_rmw fadd", "tt.atomic_rmw fmul", "type", "one of the keywords"),
    ],
)
def test_a_fault_is_reported_at_its_line(tmp_path, release, name, old, new, code, words):
    text = (FIXTURES / release / f"{name}.ttir").read_text()
    error = refusal(tmp_path, text.replace(old, new, 1))
    assert error.code == code and re.search(words, str(error))
    assert error.line == text[: text.index(old)].count("\n") + 1 and new in error.source


@pytest.mark.parametrize("release", RELEASES)
def test_a_truncated_file_is_reported_where_it_ends(tmp_path, release):
    text = (FIXTURES / release / "control.ttir").read_text()
    for length in range(0, text.rindex("}"), 23):
        error = refusal(tmp_path, text[:length])
        assert abs(error.line - text[:length].count("\n")) <= 1
    assert "ends where" in str(
        refusal(tmp_path, text[: text.index("scf.while")].rpartition("\n")[0])
    )


def test_recursion_and_loops_of_branches_are_refused(tmp_path):
    head = "tt.func @f(%x: !tt.ptr<f32>, %y: !tt.ptr<f32>) {\n"
    call = "tt.call @f(%x, %y) : (!tt.ptr<f32>, !tt.ptr<f32>) -> ()\ntt.return\n}"
    assert refusal(tmp_path, head + call).code == "limit"
    assert "form a loop" in str(refusal(tmp_path, head + "cf.br ^a\n^a:\ncf.br ^a\n}"))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: (
            "// é\n\n" + text.replace("  ", "\t").replace("\n", " \n\n").strip()
        ).encode(),
        lambda text: re.sub(r" loc\(#loc\d*\)$|^#loc.*", "", text, flags=re.MULTILINE).encode(),
    ],
    ids=["BOM", "CRLF", "CR", "UTF-16", "blanks", "no locations"],
)
def test_a_file_that_was_saved_again_reads_the_same(tmp_path, save):
    def ir_of(path):
        return deuteron.from_triton(path).bind((4,), torch.zeros(16), torch.zeros(8)).to_code("ir")

    original = FIXTURES / "3.6" / "control.ttir"
    (tmp_path / "kernel.ttir").write_bytes(save(original.read_text()))
    assert ir_of(tmp_path / "kernel.ttir") == ir_of(original)


@pytest.fixture
def command(capsys):
    return lambda *words: (main([str(word) for word in words]), *capsys.readouterr())


@pytest.mark.parametrize(
    ("emit", "mark"),
    [
        ("ir", "parallel"),
        ("cpp", "extern"),
        ("cuda", "__global__"),
        ("ptx", ".entry"),
        ("mlir", "linalg.matmul"),
    ],
)
def test_compile_needs_no_arguments(command, emit, mark):
    status, out, _ = command("compile", FIXTURES / "3.9" / "tiles.ttir", "--emit", emit)
    assert status == 0 and mark in out and "tiles" in out


def test_compile_checks_the_arguments_that_it_is_given(command):
    path = FIXTURES / "3.6" / "control.ttir"
    words = ("compile", path, "--emit", "ir", "--grid", "4", "--arg", "f32[16]", "--arg")
    assert command(*words, "f32[8]")[0] == 0
    status, _, error = command(*words, "f16[8]")
    assert status == 1 and f"{path}:" in error
    assert "'out' must be a tensor of f32, not a tensor of f16" in error


def test_run_needs_no_triton(tmp_path):
    x = np.arange(256, dtype=">f4").reshape(16, 16) % 7 - 2
    np.save(tmp_path / "my x.npy", np.asfortranarray(x))
    script = (
        "import sys; sys.modules['triton'] = None; from deuteron.cli import main; sys.exit(main())"
    )
    words = ["run", FIXTURES / "3.9" / "control.ttir", "--grid", "4", "--out", tmp_path / "results"]
    words += ["--arg", tmp_path / "my x.npy", "--arg", "f32[5]"]
    subprocess.run([sys.executable, "-c", script, *words], check=True)
    assert [path.name for path in (tmp_path / "results").iterdir()] == ["out.npy"]
    expected = control(torch.from_numpy(x.astype("f4")).flatten())
    assert np.load(tmp_path / "results" / "out.npy").tolist() == expected.tolist()


def test_run_prints_or_says_what_is_wrong(command, tmp_path):
    words = ("run", FIXTURES / "3.6" / "control.ttir", "--grid", "2", "--arg")
    assert command(*words, "f32[16]", "--arg", "f32[2]")[:2] == (0, "out =\n[4. 0.]\n")
    (tmp_path / "empty.npy").touch()
    (tmp_path / "file").touch()
    for rest, problem in (
        (["f32[16]"], "is given no value for 'out'"),
        (["f32[16]", "--arg", "3"], "'out' must be a tensor of f32, not a number of i32"),
        ([tmp_path / "empty.npy"], "holds no array"),
        ([tmp_path / "missing.npy"], "No such file"),
        (["f32[16]", "--arg", "f32[2]", "--out", tmp_path / "file"], "cannot write"),
    ):
        status, _, error = command(*words, *rest)
        assert status == 1 and problem in error
    assert "No such file" in command("run", tmp_path / "none.ttir", "--grid", "1")[2]
