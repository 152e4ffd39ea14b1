"""Fixtures for tests that run one kernel under chosen CUDA schedules."""

import pytest

import deuteron


@pytest.fixture
def scheduled(all_but_two_sms):
    """Runs a function as a kernel under a config, and checks its CUDA for `has` and `lacks`.

    The text is that for `target`, whatever the architecture that runs it. Two multiprocessors
    are left, so that a persistent block takes several items.
    """

    def run(fn, *args, has=(), lacks=(), launch=0, target="sm_90a", **config):
        kernel = deuteron.kernel(
            getattr(fn, "fn", fn),
            config=deuteron.Config(**config),
            persistent_reserved_sms=all_but_two_sms,
        )
        launches = kernel.bind(args).to_code("cuda", target).split("__global__")
        code = launches[1 + launch].split("#pragma nv_diag_suppress")[0]
        assert [text for text in has if text not in code] == []
        assert [text for text in lacks if text in code] == []
        return kernel(*args)

    return run
