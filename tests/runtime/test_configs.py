"""Configs and settings in the forms that Helion's users have them."""

import copy
import json
import pickle
import warnings

import numpy as np
import pytest
import torch

import deuteron
import deuteron.language as dl
from deuteron import Config, exc
from deuteron.autotuner import BooleanFragment, EnumFragment, IntegerFragment, PowerOfTwoFragment

interpreted = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)

# As Helion's tuner saves one.
TUNED = {
    "block_sizes": [8, 4],
    "loop_orders": [[1, 0]],
    "l2_groupings": [4, 4, 4],
    "flatten_loops": [True],
    "reduction_loops": [None],
    "range_unroll_factors": [0, 1, 2],
    "range_warp_specializes": [],
    "range_multi_buffers": [None, False],
    "load_eviction_policies": ["", "last"],
    "num_warps": 32,
    "num_stages": 8,
    "indexing": ["tensor_descriptor", "block_ptr", "pointer"],
    "pid_type": "persistent_interleaved",
    "num_sm_multiplier": 2,
    "maxnreg": None,
    "epilogue_subtile": 2,
    "advanced_controls_file": "/no/such/file.acf",
    "_triton_config_maxRegAutoWS": 152,
    "pallas_loop_type": "fori_loop",
    "waves_per_eu": 2**70,
}


def blocks(x):
    """Gives its two block sizes."""
    for i, j in dl.tile(x.size()):
        x[i, j] = i.block_size * 100 + j.block_size
    return x


def blocks_of(kernel, rows=40, device="cpu"):
    (both,) = kernel(torch.zeros(rows, 40, dtype=torch.int32, device=device)).unique().tolist()
    return list(divmod(both, 100))


def tuned(x):
    repeats = dl.register_tunable("repeats", PowerOfTwoFragment(1, 16, 4))
    offset = dl.register_tunable("offset", IntegerFragment(3, 9))
    gain = dl.register_tunable("gain", EnumFragment((0.5, 2.0)))
    negate = dl.register_tunable("negate", BooleanFragment())
    assert repeats < 32
    out = torch.empty([repeats, x.size(0)])
    for t in dl.tile(x.size(0)):
        for k in dl.static_range(repeats):
            out[k, t] = (-x[t] if negate else x[t]) * gain + offset
    return out


def test_a_file_that_helion_saved(backend, tmp_path):
    (tmp_path / "best.json").write_text(json.dumps(TUNED, indent=2))
    kernel = deuteron.kernel(blocks, config=Config.load(tmp_path / "best.json"))
    assert blocks_of(kernel, device=backend.device) == [8, 4]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved(tmp_path, encoding):
    (tmp_path / "c.json").write_text(json.dumps(TUNED, indent=2), encoding, newline="\r\n")
    assert Config.load(tmp_path / "c.json") == Config(TUNED)


@pytest.mark.parametrize("text", [b"", b"\xff{", b'{"block_sizes": [0]}', b"[" * 10**5])
def test_a_bad_file_is_named(tmp_path, text):
    (tmp_path / "bad.json").write_bytes(text)
    with pytest.raises(exc.InvalidConfig, match=r"bad\.json: error\[config\]"):
        Config.load(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("version", "advice"), [("2", "upgrade"), ("0", "write"), ('"1"', "write"), ("null", "write")]
)
def test_only_a_newer_format_asks_for_an_upgrade(version, advice):
    with pytest.raises(exc.InvalidConfig, match=f"has format {version}\nhelp: {advice}"):
        Config.from_json(f'{{"format": {version}}}')


def test_a_config_has_helions_attributes(tmp_path):
    config = Config(**TUNED)
    assert (config.num_warps, config.loop_orders, config.config["num_stages"]) == (32, [[1, 0]], 8)
    assert (Config().num_warps, Config().pid_type, Config().loop_orders) == (4, "flat", [])
    assert pickle.loads(pickle.dumps(config)) == copy.deepcopy(config) == config
    config.save(tmp_path / "new" / "folder" / "config.json")
    assert Config.load(tmp_path / "new" / "folder" / "config.json") == config


@interpreted
@pytest.mark.parametrize(
    "config",
    [
        Config(block_sizes=[[8, 4]]),
        Config(block_size=(8, 4), loop_order=[1, 0], l2_grouping=4),
        Config({"block_sizes": [8, 2]}, block_sizes=[np.int64(8), 4]),
        {"block_size": [8, 4]},
    ],
)
def test_spellings_of_block_sizes(backend, config):
    assert blocks_of(deuteron.kernel(blocks, config=config)) == [8, 4]


@interpreted
def test_a_short_list_leaves_the_rest_to_the_compiler(backend):
    assert blocks_of(deuteron.kernel(blocks, config=Config(block_sizes=[32])))[0] == 32


def test_a_loop_within_a_tile_is_clamped_to_it(backend):
    @deuteron.kernel(config=Config(block_sizes=[8, 32]))
    def inner_block(x):
        for outer in dl.tile(x.size(0)):
            for inner in dl.tile(outer.begin, outer.end):
                x[inner] = inner.block_size
        return x

    assert inner_block(torch.zeros(40, device=backend.device)).eq(8).all()


@interpreted
def test_the_interpreter_takes_the_first_legal_of_configs(backend):
    configs = [Config(block_sizes=[2, 2, 2]), Config(block_sizes=[16, 4]), Config(block_size=8)]
    kernel = deuteron.kernel(blocks, configs=configs)
    assert blocks_of(kernel) == [16, 4] and kernel.configs == configs
    assert (
        len(deuteron.kernel(tuned, configs=[{"repeats": 64}, {"repeats": 2}])(torch.ones(3))) == 2
    )
    with pytest.raises(exc.InvalidConfig, match=r"(?s)has 3 block sizes.*none compiles"):
        blocks_of(deuteron.kernel(blocks, configs=configs[:1] * 2))


@pytest.mark.parametrize("backend", ["emulator"], indirect=True)
def test_blocks_that_fit_no_gpu_are_refused_or_skipped(backend):
    def matmul(a, b):
        out = a.new_empty([a.size(0), b.size(1)])
        for i, j in dl.tile(out.size()):
            acc = dl.zeros([i, j])
            for k in dl.tile(a.size(1)):
                acc = dl.dot(a[i, k], b[k, j], acc=acc)
            out[i, j] = acc
        return out

    args = [torch.empty(4096, 4096, dtype=torch.float16, device="meta")] * 2
    huge, usual = Config(block_sizes=[1024] * 3), Config(block_sizes=[64] * 3)
    with pytest.raises(exc.InvalidConfig, match="does not fit sm_90a"):
        deuteron.kernel(matmul, config=huge).bind(args).to_code(target="sm_90a")
    assert deuteron.kernel(matmul, configs=[huge, usual]).autotune(args) == usual


@interpreted
def test_user_tunables(backend):
    x = torch.ones(3)
    assert deuteron.kernel(tuned)(x).tolist() == [[3.5] * 3] * 4
    config = Config(repeats=np.int32(2), offset=7, gain=2.0, negate=True)
    assert deuteron.kernel(tuned, config=config)(x).tolist() == [[5.0] * 3] * 2
    with pytest.raises(exc.InvalidConfig, match="the config's 'offset' is no number"):
        deuteron.kernel(tuned, config=Config(offset="7"))(x)
    default = deuteron.kernel(tuned, config=config).bind((x,)).config_spec.default_config()
    assert default.items() >= {"repeats": 4, "offset": 3, "gain": 0.5, "negate": False}.items()


def test_fragments():
    assert [IntegerFragment(2, 8, value).default() for value in (None, 0, 5, 99)] == [2, 2, 5, 8]
    for make in (lambda: IntegerFragment(8, 2), lambda: EnumFragment(())):
        with pytest.raises(exc.InvalidConfig, match="Fragment"):
            make()


@interpreted
def test_bound_kernels_take_configs(backend):
    kernel = deuteron.kernel(blocks, config=Config(block_sizes=[8, 8]))
    bound = kernel.bind((torch.zeros(40, 40, dtype=torch.int32),))
    other = Config(block_sizes=[16, 2])
    assert blocks_of(bound.compile_config(other)) == [16, 2]
    assert blocks_of(bound) == blocks_of(bound.compile_config()) == [8, 8]
    code = bound.to_code(other)
    assert code == bound.to_triton_code(other) == bound.to_code(config=other) != bound.to_code()

    bound.set_config(other)
    assert blocks_of(kernel) == blocks_of(bound) == [16, 2] and bound.to_code() == code
    assert blocks_of(kernel, rows=41) == [8, 8]
    with pytest.raises(exc.InvalidConfig, match="has 3 block sizes"):
        bound.set_config({"block_sizes": [2, 2, 2]})
    assert blocks_of(kernel) == [16, 2]
    kernel.reset()
    assert kernel.variant_count == 0 and blocks_of(kernel) == [8, 8]


def test_autotune_keeps_blocks_that_shape_the_result(backend):
    kernel = deuteron.kernel(blocks, autotune_budget_seconds=1)
    x = torch.zeros(40, 40, dtype=torch.int32, device=backend.device)
    config = kernel.autotune((x,))
    assert not x.any() and x._version == 0
    assert config.block_sizes == kernel.bind((x,)).config_spec.default_config().block_sizes
    assert blocks_of(kernel, device=backend.device) == config.block_sizes


@interpreted
def test_overrides_apply_where_no_config_is_given(backend):
    overrides = {"autotune_config_overrides": {"block_sizes": [2, 32]}}
    assert blocks_of(deuteron.kernel(blocks, **overrides)) == [2, 32]
    assert blocks_of(deuteron.kernel(blocks, config={"block_size": [4, 4]}, **overrides)) == [4, 4]


@interpreted
def test_a_kernels_settings_and_configs_can_be_assigned(backend):
    kernel = deuteron.kernel(blocks, config=Config(block_sizes=[8, 8]), backend="cute")
    twin = deuteron.kernel(kernel.fn, configs=kernel.configs, settings=kernel.settings)
    assert blocks_of(kernel) == [8, 8]
    kernel.configs = [Config(block_sizes=[4, 4])]
    kernel.settings.static_shapes = False
    assert blocks_of(kernel) == blocks_of(kernel, rows=48) == [4, 4] and kernel.variant_count == 1
    assert blocks_of(twin) == [8, 8] and twin.settings.static_shapes
    assert (twin.settings.backend, twin.settings.autotune_max_generations) == ("cute", None)
    assert deuteron.Settings(**kernel.settings.to_dict()).static_shapes is False


@pytest.mark.parametrize("prefix", ["DEUTERON", "HELION"])
@pytest.mark.parametrize(
    ("name", "text", "value", "bad"),
    [
        ("autotune_effort", " Quick ", "quick", "lots"),
        ("autotune_budget_seconds", "30", 30, "soon"),
        ("force_autotune", "yes", True, "2"),
        ("static_shapes", "OFF", False, "dynamic"),
        ("index_dtype", "torch.int64", "int64", "float32"),
        ("fast_math", "True\n", True, "very"),
        ("print_output_code", "1", True, "cuda"),
        ("ignore_warnings", "A, B", ("A", "B"), None),
    ],
)
def test_settings_from_the_environment(monkeypatch, prefix, name, text, value, bad):
    variable = f"{prefix}_{name.upper()}"
    monkeypatch.setenv(variable, text)
    assert getattr(deuteron.Settings(), name) == value
    if bad:
        monkeypatch.setenv(variable, bad)
        expect, kind = (
            (pytest.warns, deuteron.KernelWarning)
            if "autotune" in name
            else (pytest.raises, exc.InvalidConfig)
        )
        with expect(kind, match=f"{variable} is '{bad}'"):
            deuteron.Settings()
        assert getattr(deuteron.Settings(**{name: value}), name) == value


def test_ref_mode_beats_the_environment(monkeypatch):
    monkeypatch.delenv("DEUTERON_INTERPRET", raising=False)
    monkeypatch.setenv("HELION_INTERPRET", " true ")
    args = (torch.zeros(4, 4),)
    kernel = deuteron.kernel(blocks)
    assert kernel.settings.ref_mode is deuteron.RefMode.EAGER
    assert 'extern "C"' not in kernel.bind(args).to_code()
    assert 'extern "C"' in deuteron.kernel(blocks, ref_mode="off").bind(args).to_code()


@interpreted
def test_autotuning_can_be_disallowed(backend, monkeypatch):
    monkeypatch.setenv("HELION_DISALLOW_AUTOTUNING", "1")
    kernel = deuteron.kernel(blocks)
    with pytest.raises(exc.AutotuningDisallowedInEnvironment):
        kernel.autotune((torch.zeros(4, 4),))
    assert len(blocks_of(kernel)) == 2


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_the_cache_can_be_skipped(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("DEUTERON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("HELION_SKIP_CACHE", "1")
    assert blocks_of(deuteron.kernel(blocks, config={"block_sizes": [2, 16]})) == [2, 16]
    assert not list(tmp_path.glob("kernels-*/*"))


@interpreted
@pytest.mark.parametrize(("logs", "lines"), [("0", 0), ("all", 1), ("+all", 2)])
def test_logs(backend, monkeypatch, capsys, logs, lines):
    monkeypatch.setenv("HELION_LOGS", logs)
    blocks_of(deuteron.kernel(blocks))
    printed = capsys.readouterr().err
    assert ("variant 1 of blocks" in printed) + ("kernel blocks" in printed) == lines


@interpreted
def test_warnings_have_helions_classes(backend):
    def inverted(x):
        y = torch.linalg.inv(x)
        for t in dl.tile(x.size()):
            x[t] = y[t]

    with pytest.warns(exc.TensorOperationInWrapper):
        deuteron.kernel(inverted, ignore_warnings=[exc.WrongDevice])(torch.eye(3))
    for ignored in (exc.TensorOperationInWrapper, exc.BaseWarning):
        with warnings.catch_warnings(action="error"):
            deuteron.kernel(inverted, ignore_warnings=[ignored])(torch.eye(3))
