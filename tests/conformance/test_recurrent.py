"""Compares the recurrent operators with ONNX Runtime's."""

import numpy as np
import pytest
from versus import agree

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
DIRECTIONS = ["forward", "reverse", "bidirectional"]


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape: random.normal(0, 0.5, shape).astype("f")


def layer(normal, name, direction="forward", lengths=(4, 0, 2), units=5, **attributes):
    """Compares a layer with every input and output."""
    count, gates = 1 + (direction == "bidirectional"), GATES[name] * units
    batch = len(lengths)
    inputs = [normal(max(lengths) + 1, batch, 3), normal(count, gates, 3)]
    inputs += [normal(count, gates, units) / units**0.5, normal(count, 2 * gates)]
    inputs += [np.array(lengths, "i"), normal(count, batch, units)]
    if name == "LSTM":
        inputs += [normal(count, batch, units), normal(count, 3 * units)]
    attributes |= {"direction": direction, "hidden_size": units}
    agree(name, *inputs, outputs=2 + (name == "LSTM"), **attributes)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", GATES)
def test_directions_and_lengths(normal, name, direction):
    layer(normal, name, direction, opset=7)


@pytest.mark.parametrize("name", GATES)
def test_layers_that_are_divided_among_threads(normal, name):
    layer(normal, name, "bidirectional", lengths=[3] * 7, units=70)


@pytest.mark.parametrize("name", GATES)
def test_clip(normal, name):
    layer(normal, name, clip=0.3)


def test_variants(normal):
    layer(normal, "GRU", "bidirectional", linear_before_reset=1)
    layer(normal, "LSTM", "bidirectional", input_forget=1)


def test_activations_take_their_parameters_in_order(normal):
    names = ["HardSigmoid", "Softsign", "ScaledTanh", "Sigmoid", "LeakyRelu", "Elu"]
    lists = {"activation_alpha": [0.3, 0.9, 0.1, 0.7], "activation_beta": [0.4, 1.2]}
    layer(normal, "LSTM", "bidirectional", activations=names, **lists)
    layer(normal, "GRU", activations=["HardSigmoid", "Softplus"])
    lists = {"activation_alpha": [0.3], "activation_beta": [0.2]}
    layer(normal, "RNN", "bidirectional", activations=["Relu", "Affine"], **lists)


@pytest.mark.parametrize(("dtype", "shape"), [("u1", (2,)), ("i1", (2, 24))])
def test_dynamic_quantize_lstm(normal, dtype, shape):
    zero = np.full(shape, 128 if dtype == "u1" else 0, dtype)
    w, r = ((normal(2, rows, 24) * 30 + zero.flat[0]).astype(dtype) for rows in (7, 6))
    inputs = [normal(4, 1, 7), w, r, normal(2, 48), np.array([3], "i"), normal(2, 1, 6), None, None]
    inputs += [abs(normal(*shape)) / 30, zero, abs(normal(*shape)) / 30, zero]
    name = "com.microsoft.DynamicQuantizeLSTM"
    agree(name, *inputs, outputs=3, hidden_size=6, direction="bidirectional")


@pytest.mark.parametrize("steps", [1, 9])
def test_causal_conv(normal, steps):
    name, filters = "com.microsoft.CausalConvWithState", [normal(6, 1, 3), normal(6)]
    agree(name, normal(2, 6, steps), *filters, normal(2, 6, 4), outputs=2, dilation=2)
    x, past = normal(2, steps, 3, 2), normal(2, 2, 3, 2)
    agree(name, x, *filters, past, outputs=2, channels_last=1, activation="silu")


@pytest.mark.parametrize(("queries", "keys", "values"), [(4, 2, 2), (2, 2, 4), (2, 4, 4)])
@pytest.mark.parametrize(("rule", "decays"), [("gated_delta", 1), ("gated", 3)])
def test_linear_attention(normal, queries, keys, values, rule, decays):
    inputs = [normal(2, 5, queries * 3), normal(2, 5, keys * 3), normal(2, 5, values * 7)]
    inputs += [normal(2, values, 3, 7), -abs(normal(2, 5, values * decays))]
    inputs += [abs(normal(2, 5, values))] if "delta" in rule else []
    heads = {"q_num_heads": queries, "kv_num_heads": values}
    agree("com.microsoft.LinearAttention", *inputs, outputs=2, update_rule=rule, **heads)


def test_gates(normal):
    x, y = normal(2, 3, 6), normal(2, 3, 6)
    agree("com.microsoft.LinearAttentionGate", x, normal(6), normal(6), y, outputs=2)
    agree("com.microsoft.GatedRMSNorm", x, normal(3), y)
    agree("com.microsoft.GatedAdd", x, y, normal(2, 3, 1))
