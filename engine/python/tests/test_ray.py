"""Runs `on_ray.py` on a cluster that reaches nothing but loopback."""

import os
import subprocess
import sys
from pathlib import Path

import opweave
from support import ROOT, TEXT

# Where the system allows it, the cluster has a network of its own.
ISOLATE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "sh"]


def test_two_actors_give_the_result_of_one_process_also_if_one_is_killed(tmp_path: Path) -> None:
    # This downloads the model if need be.
    opweave.Predictor(ROOT / "plugins/examples/text/pipeline.toml", plugins=[TEXT])
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    # Should the example fail to provide this file, Ray must still ask no metadata server.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {
        "HOME": str(tmp_path),
        "HF_HOME": os.environ.get("HF_HOME") or str(caches / "huggingface"),
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": f"{ROOT}/engine/python/examples:{ROOT}/engine/python/tests",
    }
    environment = {name: value for name, value in environment.items() if name[:4] != "RAY_"}
    trial = subprocess.run(["env", *ISOLATE, "true"], capture_output=True)
    command = [*(ISOLATE if trial.returncode == 0 else []), sys.executable, "-m", "on_ray"]
    subprocess.run(command, env=environment, check=True, timeout=900)
