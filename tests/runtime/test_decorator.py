"""Configs, settings, and bound kernels."""

import re
import warnings

import pytest
import torch

import deuteron
import deuteron.language as dl

pytestmark = [
    pytest.mark.parametrize("backend", ["interpreter"], indirect=True),
    pytest.mark.usefixtures("backend"),
]

X = torch.zeros(40, dtype=torch.int64)


def tile_starts(x):
    out = torch.empty_like(x)
    for t in dl.tile(x.size(0)):
        out[t] = x[t] + t.begin
    return out


def matmul(a, b):
    out = a.new_empty([a.size(0), b.size(1)])
    for i, j in dl.tile(out.size()):
        out[i, j] = dl.dot(a[i, :], b[:, j])
    return out


def ir_of(function, *args, **options):
    return deuteron.kernel(function, **options).bind(args).to_code("ir")


@pytest.mark.parametrize(
    "options",
    [
        {"config": deuteron.Config(block_sizes=[16], num_warps=4, indexing="pointer")},
        {"config": deuteron.Config(block_size=16, loop_orders=[[1, 0], [0]], waves_per_eu=2)},
        {"config": {"block_sizes": [16]}},
        {"configs": [deuteron.Config(block_sizes=[16]), deuteron.Config(block_sizes=[4])]},
    ],
)
def test_block_sizes_bind_and_other_fields_are_hints(options):
    assert deuteron.jit(**options)(tile_starts)(X).tolist() == [i // 16 * 16 for i in range(40)]


def test_too_many_block_sizes():
    kernel = deuteron.kernel(tile_starts, config=deuteron.Config(block_sizes=[16, 16]))
    with pytest.raises(deuteron.Error, match="has 2 block sizes, but the kernel takes 1"):
        kernel(X)


@pytest.mark.parametrize("size", [0, -4, 2.0, "8", True, [[0]], 2**40])
def test_what_is_not_a_block_size(size):
    with pytest.raises(deuteron.Error, match="is not a block size"):
        deuteron.Config(block_sizes=[size])


def test_a_config_is_a_mapping_that_can_be_stored(tmp_path):
    config = deuteron.Config(block_sizes=(8, None), pid_type="flat", num_warps=None)
    assert dict(config) == {"block_sizes": [8, None], "pid_type": "flat"}
    assert eval(repr(config)) == config
    config.save(tmp_path / "config.json")
    assert {deuteron.Config.load(tmp_path / "config.json")} == {config}
    assert deuteron.Config.from_json('{"block_sizes": [4]}').block_sizes == [4]
    for text in ("", "[]", '{"format": 2}'):
        with pytest.raises(deuteron.Error, match="the config"):
            deuteron.Config.from_json(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_warps": 4}, "no setting 'num_warps'"),
        ({"dot_precision": "fp16"}, "dot_precision is 'fp16'"),
        ({"index_dtype": torch.int8}, "make it one of int32, int64"),
        ({"fast_math": "very"}, "fast_math is 'very'"),
        ({"persistent_reserved_sms": -1}, "not negative"),
        ({"ignore_warnings": 3}, "names of warnings"),
        ({"settings": deuteron.Settings(), "fast_math": True}, "settings= is misused"),
        ({"config": {}, "configs": [{}]}, "configs= is misused"),
        ({"config": [16]}, "is not a config"),
        ({"key": 3}, "key= is 3"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(deuteron.Error, match=message):
        deuteron.kernel(**options)


def test_settings_that_change_nothing_are_accepted():
    options = {"autotune_effort": "none", "backend": "cute", "pallas_interpret": True}
    assert ir_of(tile_starts, X, **options) == ir_of(tile_starts, X)


def test_settings_reach_the_compiler():
    a = torch.ones(8, 8)
    assert "tf32" in ir_of(matmul, a, a)
    assert "ieee" in ir_of(matmul, a, a, settings=deuteron.Settings(dot_precision="highest"))
    assert "i64" not in ir_of(matmul, a, a)
    assert "i64" in ir_of(matmul, a, a, index_dtype=torch.int64)
    assert "fast_math" in ir_of(matmul, a, a, fast_math=True)


def test_a_decorator_beats_our_variable_which_beats_helions(monkeypatch):
    monkeypatch.setenv("HELION_INDEX_DTYPE", "int64")
    assert deuteron.Settings().index_dtype == "int64"
    monkeypatch.setenv("DEUTERON_INDEX_DTYPE", "int32")
    assert deuteron.Settings().index_dtype == "int32"
    assert deuteron.Settings(index_dtype=torch.int64).index_dtype == "int64"
    with pytest.raises(deuteron.Error, match="settings cannot change"):
        deuteron.Settings().fast_math = True


def test_ref_mode_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("DEUTERON_INTERPRET", "0")
    monkeypatch.setenv("DEUTERON_CXX", "/no/such/compiler")
    a = torch.ones(3, 3)
    assert deuteron.kernel(matmul, ref_mode=deuteron.RefMode.EAGER)(a, a).eq(3).all()


def test_print_output_code_prints_each_new_kernel(capsys):
    kernel = deuteron.kernel(tile_starts, print_output_code=True)
    kernel(X)
    assert "tile_starts" in capsys.readouterr().err
    kernel(X)
    assert capsys.readouterr().err == ""
    kernel.reset()
    kernel(X)
    assert "tile_starts" in capsys.readouterr().err


def test_key_adds_to_the_key():
    kernel = deuteron.kernel(tile_starts, key=lambda x: int(x[0]))
    first, second, third = (kernel.bind([X + start]).compile() for start in (0, 1, 0))
    assert first == third != second
    with pytest.raises(deuteron.Error, match="cannot be hashed"):
        deuteron.kernel(tile_starts, key=lambda x: [1])(X)


def test_warnings_can_be_ignored_by_name():
    def doubled(x):
        y = x * 2
        for t in dl.tile(x.size(0)):
            x[t] = y[t]

    with pytest.warns(deuteron.KernelWarning, match=re.escape("y = x * 2")):
        deuteron.kernel(doubled)(X)
    with warnings.catch_warnings(action="error"):
        deuteron.kernel(doubled, ignore_warnings=["TensorOperationInWrapper"])(X)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("emit", "target", "mark"),
    [
        ("ir", None, "tile_starts"),
        ("cpp", None, 'extern "C"'),
        ("cuda", None, "tile_starts"),
        ("ptx", "sm_90a", ".target sm_90a"),
        ("ptx", "sm_80", ".target sm_80"),
    ],
)
def test_to_code_needs_neither_a_gpu_nor_data(device, emit, target, mark):
    assert mark in deuteron.kernel(tile_starts).bind((X.to(device),)).to_code(emit, target)


def test_the_default_architecture_follows_the_environment(monkeypatch):
    bound = deuteron.kernel(tile_starts).bind((X,))
    monkeypatch.delenv("DEUTERON_ARCH", raising=False)
    assert ".target sm_90a" in bound.to_code("ptx")
    monkeypatch.setenv("DEUTERON_ARCH", "sm_80")
    assert ".target sm_80" in bound.to_code("ptx")


def test_bad_requests_for_code():
    kernel = deuteron.kernel(tile_starts)
    for request, message in [
        (("sass",), "no kind of code called 'sass'"),
        (("cuda", "sm_70"), "no target 'sm_70'"),
        (("cuda", "cpu"), "no cuda code for cpu"),
        (("cpp", "sm_90a"), "no cpp code for sm_90a"),
    ]:
        with pytest.raises(deuteron.Error, match=message):
            kernel.bind((X,)).to_code(*request)
    with pytest.raises(deuteron.Error, match="bind takes a tuple"):
        kernel.bind(X)


def test_compile_runs_nothing():
    @deuteron.kernel
    def increment(x):
        for t in dl.tile(x.size(0)):
            x[t] = x[t] + 1

    x = torch.zeros(5)
    times = increment.bind((x,)).compile()
    assert times.passes_seconds > 0 and times.native_seconds > 0
    assert not x.any()


def test_get_num_sm_agrees_inside_and_outside_a_kernel():
    @deuteron.kernel
    def processors(x):
        count = deuteron.runtime.get_num_sm(x.device)
        for t in dl.tile(x.size(0)):
            x[t] = 0
        return count

    assert processors(X) == deuteron.runtime.get_num_sm(X.device) >= 1
    assert deuteron.runtime.get_num_sm("cpu", reserved_sms=10**6) == 1
