"""ONNX Runtime, as the benchmarks on the CPU set it up."""

import onnxruntime


def session(
    model: str,
    threads: int,
    optimises: bool = True,
    custom_ops: str | None = None,
    is_exact: bool = False,
) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = (
        levels.ORT_ENABLE_ALL if optimises else levels.ORT_DISABLE_ALL
    )
    # Without VNNI, its 8-bit sums otherwise saturate.
    options.add_session_config_entry("session.x64quantprecision", str(int(is_exact)))
    options.log_severity_level = 3
    if custom_ops:
        options.register_custom_ops_library(custom_ops)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
