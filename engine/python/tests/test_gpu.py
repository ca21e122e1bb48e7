"""Runs on a GPU, which is the simulator's."""

from pathlib import Path

import pytest
from support import LIBRARIES, program

KEPT = """
    import numpy as np
    kept = predictor(unary("Neg"), device="cuda", device_outputs=["y"])
    y = kept.run({"x": np.float32([[1, 2, 3]])})["y"]
"""


@pytest.fixture(autouse=True)
def driver(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    path = tmp_path / "libcuda.so.1"
    path.symlink_to(LIBRARIES / "libopweave_cuda_sim.so")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    return path


def test_without_a_driver_the_cpu_works_and_cuda_says_why_not(driver: Path) -> None:
    driver.unlink()
    driver.touch()
    program("""
        assert predictor(unary("Neg")).run({"x": 2})["y"] == -2
        with fails("device", "no NVIDIA driver"):
            predictor(unary("Neg"), device="cuda")
    """)


def test_an_output_stays_on_the_gpu_and_serves_any_run() -> None:
    program(f"""{KEPT}
    assert (type(y), y.shape, y.dtype, y.device) == (opweave.GpuArray, (1, 3), "f32", "cuda:0")
    assert y.numpy().tolist() == [[-1, -2, -3]]
    import copy
    assert y.numpy().flags.writeable and copy.deepcopy([y])[0] is y
    assert kept.run(dict(x=y))["y"].numpy().tolist() == [[1, 2, 3]]
    assert predictor(unary("Abs")).run(dict(x=y))["y"].tolist() == [[1, 2, 3]]
    with pytest.raises(TypeError, match="call `numpy"):
        np.asarray(y)
    """)


def test_a_gpu_tensor_crosses_by_dlpack_with_the_default_stream() -> None:
    program(f"""{KEPT}
    class Foreign:
        def __dlpack_device__(self):
            return y.__dlpack_device__()

        def __dlpack__(self, **arguments):
            self.stream = arguments["stream"]
            return y.__dlpack__(**arguments)

    x = Foreign()
    assert kept.run(dict(x=x))["y"].numpy().tolist() == [[1, 2, 3]]
    assert (x.__dlpack_device__(), x.stream) == ((2, 0), 1)
    with pytest.raises(BufferError, match="only shared"):
        y.__dlpack__(max_version=(1, 0), dl_device=(1, 0))
    """)


def test_a_pickle_keeps_the_outputs_on_the_gpu() -> None:
    program(f"""{KEPT}
    import pickle
    assert pickle.loads(pickle.dumps(kept)).run(dict(x=1))["y"].device == "cuda:0"
    """)
