"""Compares the operators of transformers with ONNX Runtime's."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from versus import agree, agree_on, model_of

MS = "com.microsoft."
# A score near -10000 keeps three decimals.
MASKED = {"rtol": 2e-3, "atol": 2e-3}
HALF = {"rtol": 1e-2, "atol": 1e-2}


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape: random.normal(size=shape).astype("f")


def ints(*values):
    return np.array(values, "i")


def halved(inputs):
    return [x.astype("f2") if x is not None and x.dtype == "f" else x for x in inputs]


def agree_by_names(operator, inputs, outputs, **attributes):
    """For nodes with unnamed outputs, or with a `qk`, whose type must be declared."""
    given = {f"input{at}": x for at, x in enumerate(inputs) if x is not None}
    names = ["" if x is None else f"input{at}" for at, x in enumerate(inputs)]
    node = helper.make_node(operator, names, outputs, domain="com.microsoft", **attributes)
    model = model_of([node], given, [name for name in outputs if name])
    if outputs[-1] == "qk":
        model.graph.output[-1].type.tensor_type.elem_type = TensorProto.FLOAT
    agree_on(model, given)


@pytest.mark.parametrize("causal", [0, 1])
def test_attention_of_several_blocks(normal, causal):
    q, k, v = normal(2, 4, 45, 5), normal(2, 2, 45, 5), normal(2, 2, 45, 3)
    past = [normal(2, 2, 30, 5), normal(2, 2, 30, 3)]
    agree("Attention", q, k, v, normal(2, 1, 45, 75), *past, outputs=4, is_causal=causal)
    lengths = np.array([45, 9])
    agree("Attention", q[:, :, :7], k, v, None, None, None, lengths, opset=24, is_causal=causal)


def test_attention_with_hidden_rows(normal):
    mask = normal(2, 1, 3, 4) > -0.5
    mask[0, 0, 1] = False
    operands = [normal(2, 3, 8), normal(2, 4, 4), normal(2, 4, 6), mask]
    agree("Attention", *operands, q_num_heads=4, kv_num_heads=2, softcap=1.5, scale=0.7)


MASKS = [
    None,
    ints(7, 4),
    ints(7, 6, 0, 2),
    ints(7, 0),
    ints([1] * 7, [0, 0, 1, 1, 1, 1, 0]),
    ints([0], [0]),
    (np.arange(42).reshape(2, 3, 7) % 4 > 0).astype("i"),
]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("causal", [0, 1])
def test_attention_with_projection(normal, mask, causal):
    inputs = [normal(2, 3, 5), normal(5, 18), normal(18), mask, normal(2, 2, 2, 4, 3)]
    agree(MS + "Attention", *inputs, outputs=2, num_heads=2, unidirectional=causal, **MASKED)


def test_attention_with_wider_values_and_a_bias(normal):
    inputs = [normal(2, 3, 5), normal(5, 14), normal(14), ints(3, 2), None, normal(1, 2, 3, 3)]
    attributes = {"qkv_hidden_sizes": [4, 4, 6], "scale": 0.3, "mask_filter_value": -2.0}
    agree(MS + "Attention", *inputs, num_heads=2, **attributes)


@pytest.mark.parametrize(("dtype", "shape"), [("u1", ()), ("i1", (18,))])
def test_quantised_attention(normal, dtype, shape):
    zero = np.full(shape, 120 if dtype == "u1" else 0, dtype)
    inputs = [(normal(2, 3, 5) * 30 + 125).astype("u1"), (normal(5, 18) * 15 + zero).astype(dtype)]
    inputs += [normal(18), np.array(0.03, "f"), np.array(abs(normal(*shape)) / 30), ints(7, 5)]
    inputs += [np.array(125, "u1"), zero, normal(2, 2, 2, 4, 3)]
    agree(MS + "QAttention", *inputs, outputs=2, num_heads=2, unidirectional=1)


@pytest.mark.parametrize("mask", [None, MASKS[1], MASKS[4], MASKS[6]])
def test_multi_head_attention(normal, mask):
    inputs = [normal(2, 3, 6), normal(2, 3, 6), normal(2, 3, 6), normal(18), mask]
    inputs += [normal(2, 1, 3, 7), normal(2, 2, 4, 3), normal(2, 2, 4, 3)]
    agree(MS + "MultiHeadAttention", *inputs, outputs=3, num_heads=2, unidirectional=1, **MASKED)


def test_cross_attention(normal):
    q, bias = normal(2, 3, 6), normal(18)
    agree(MS + "MultiHeadAttention", q, normal(2, 5, 6), normal(2, 5, 4), normal(16), num_heads=2)
    inputs = [q, normal(2, 2, 5, 3), normal(2, 2, 5, 3), bias]
    agree_by_names("MultiHeadAttention", inputs, ["y", "", "", "qk"], num_heads=2)


def test_beams(normal):
    new = [normal(4, 1, 8) for _ in range(3)]
    past = [normal(4, 2, 6, 4), normal(4, 2, 6, 4), ints(3)]
    beams, outputs = (normal(2, 2, 6) > 0).astype("i"), ["y", "keys", "values"]
    agree_by_names(
        "MultiHeadAttention", [*new, None, None, None, *past, beams], outputs, num_heads=2
    )
    inputs = [*new, np.ones((4, 4), "i"), None, *past, ints(2), beams, normal(24)]
    attributes = {"num_heads": 2, "past_present_share_buffer": 1}
    agree_by_names("DecoderMaskedMultiHeadAttention", inputs, outputs, **attributes)


def grouped(normal, tokens, totals, room):
    """The inputs up to the angles, for 4 heads of 16 that share 2."""
    batch = len(totals)
    new = [normal(batch, tokens, heads * 16) for heads in (4, 2, 2)]
    past = [normal(batch, 2, room, 16) for _ in range(2)]
    return [*new, *past, ints(*totals) - 1, ints(max(totals)), normal(60, 8), normal(60, 8)]


def agree_grouped(inputs, outputs=3, **attributes):
    attributes |= {"num_heads": 4, "kv_num_heads": 2}
    agree(MS + "GroupQueryAttention", *inputs, outputs=outputs, **attributes)


STEPS = [(40, [40], 0), (3, [3, 1], 9), (1, [6, 3], 5), (1, [6, 3], 9), (20, [55], 35)]


@pytest.mark.parametrize("step", STEPS)
def test_grouped_attention(normal, step):
    inputs = grouped(normal, *step)
    agree_grouped(inputs, do_rotary=1)
    agree_grouped(inputs[:7], local_window_size=3, softcap=2.0, scale=0.4)
    packed = [np.concatenate(inputs[:3], axis=2), None, None, *inputs[3:]]
    agree_grouped(packed, do_rotary=1, rotary_interleaved=1, smooth_softmax=1)


@pytest.mark.parametrize("step", [(3, [3, 3], 0), (1, [6, 3], 5), (3, [7], 4)])
def test_grouped_attention_with_every_input(normal, step):
    tokens, totals, _ = step
    positions = (abs(normal(len(totals), tokens)) * 9).astype("i8")
    more = [positions, normal(len(totals), 1, tokens, max(totals)), normal(4)]
    for mode in 1, 2:
        agree_grouped(grouped(normal, *step) + more, 4, do_rotary=1, qk_output=mode)


def test_grouped_attention_of_chunks(normal):
    inputs = grouped(normal, 3, [5, 3], 6)
    agree_grouped([*inputs, *[None] * 7, ints(3, 3)], do_rotary=1)


def test_grouped_attention_variants(normal):
    agree_grouped(halved(grouped(normal, 1, [6], 5)), do_rotary=1, **HALF)
    agree_grouped(grouped(normal, 4, [4, 2], 0)[:7], causal=0)
    shared = grouped(normal, 2, [5], 5)
    shared[1:3] = [normal(1, 0, 32)] * 2
    agree_grouped(shared, do_rotary=1)


@pytest.mark.parametrize(("tokens", "total", "room"), [(1, 9, 3), (7, 7, 3), (2, 11, 5), (4, 8, 5)])
def test_sliding_cache(normal, tokens, total, room):
    inputs = [*grouped(normal, tokens, [total], room), None, normal(1, 4, tokens, total)]
    agree_grouped(inputs, do_rotary=1, local_window_size=3, sliding_window_cache=1)


def test_rotary_embedding(normal):
    name, angles, ids = (
        MS + "RotaryEmbedding",
        [normal(9, 2), normal(9, 2)],
        np.array([[3, 0, 8]] * 2),
    )
    agree(name, normal(2, 3, 8), np.array([4]), *angles)
    agree(name, normal(2, 5, 3, 4), ids, *angles, interleaved=1, scale=2.0)
    agree(name, normal(2, 3, 12), ids, *angles, num_heads=2, rotary_embedding_dim=4)
    agree(name, *halved([normal(2, 3, 8), ids, *angles]), **HALF)


@pytest.mark.parametrize("layout", [0, 1])
def test_multimodal_rotary_embedding(normal, layout):
    inputs = [normal(2, 3, 32), np.arange(18).reshape(3, 2, 3) % 7, normal(7, 8), normal(7, 8)]
    attributes = {"mrope_section": [4, 3, 1], "mrope_layout": layout, "num_heads": 2}
    agree(MS + "MRotaryEmbedding", *inputs, scale=1.5, interleaved=layout, **attributes)


def test_normalisations(normal):
    x, skip, columns = normal(2, 3, 40), normal(1, 3, 40), [normal(40) for _ in range(3)]
    agree(MS + "SkipLayerNormalization", x, skip, *columns, outputs=4)
    agree(MS + "SkipSimplifiedLayerNormalization", x, x, *columns[:2], outputs=4, epsilon=0.1)
    agree(MS + "SkipLayerNormalization", *halved([x, skip[0], *columns]), **HALF)
    inputs, outputs = [x[0], skip[0], columns[0]], ["y", "", "", "sum"]
    agree_by_names("SkipSimplifiedLayerNormalization", inputs, outputs)
    agree("SimplifiedLayerNormalization", x, skip[0], outputs=2, axis=1, opset=14)


def test_embedding(normal):
    words, mask = ints([3, 0, 6], [1, 1, 2]), ints([1, 1, 1], [0, 1, 0])
    tables = [normal(7, 5), normal(4, 5), normal(2, 5), normal(5), normal(5)]
    agree(MS + "EmbedLayerNormalization", words, mask, *tables, mask, ints([3, 1, 0]), outputs=3)
    tables = [(table * 30).astype("i1") for table in tables]
    parameters = [np.array(at / 50, "f") for at in range(1, 6)] + [np.array(3, "i1")] * 5
    agree(MS + "QEmbedLayerNormalization", words, mask, *tables, mask, *parameters, outputs=2)


def test_gelu(normal):
    for name in "Gelu", "FastGelu", "QuickGelu":
        agree(MS + name, normal(3, 21))
    for name in "BiasGelu", "FastGelu":
        agree(MS + name, normal(3, 21), normal(21))


@pytest.mark.parametrize("flags", range(16))
def test_fused_matmul(normal, flags):
    names = ["transA", "transB", "transBatchA", "transBatchB"]
    attributes = {name: flags >> at & 1 for at, name in enumerate(names)}
    agree(MS + "FusedMatMul", normal(3, 3, 3, 3), normal(3, 3, 3, 3), alpha=0.3, **attributes)


ACTIVATIONS = {
    "Relu": {},
    "Softsign": {},
    "Elu": {"activation_alpha": 0.4},
    "HardSigmoid": {"activation_alpha": 0.3, "activation_beta": 0.4},
    "ParametricSoftplus": {"activation_alpha": 0.3, "activation_beta": 0.4},
    "Selu": {"activation_alpha": 0.3, "activation_gamma": 0.4},
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_fused_gemm(normal, name):
    inputs = [normal(3, 4), normal(5, 4), normal(5)]
    agree(MS + "FusedGemm", *inputs, transB=1, beta=0.5, activation=name, **ACTIVATIONS[name])


def test_fused_conv(normal):
    inputs = [normal(2, 3, 5, 5), normal(4, 3, 3, 3), normal(4), normal(2, 4, 3, 3)]
    agree(MS + "FusedConv", *inputs, activation="HardSigmoid", activation_params=[0.1, 0.4])
    agree(MS + "FusedConv", *inputs[:2], activation="Tanh", pads=[1] * 4)


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity", "swiglu"])
def test_experts(normal, activation):
    attributes = {"k": 2, "activation_type": activation}
    units = 12 if activation == "swiglu" else 6
    if activation == "swiglu":
        attributes |= {"swiglu_fusion": 1, "swiglu_limit": 1.5, "normalize_routing_weights": 1}
        attributes |= {"activation_alpha": 1.7, "activation_beta": 1.0}
    inputs = [normal(2, 3, 4), normal(6, 5), normal(5, units, 4), normal(5, units)]
    agree(MS + "MoE", *inputs, normal(5, 4, 6), normal(5, 4), **attributes)
