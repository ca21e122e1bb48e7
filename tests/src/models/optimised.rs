//! Models as ONNX Runtime's optimiser and quantisers write them.

use opweave::{DType, Dim, Graph, Tensor};

use super::Builder;
use super::transformers::{LAYERS, TOKENS};

const WIDTH: usize = 32;

impl Builder {
    fn bytes(&mut self, dtype: DType, shape: &[usize]) -> String {
        let all: Vec<_> =
            (0..shape.iter().product()).map(|_| self.random.below(256) as u8).collect();
        self.constant(Tensor::from_bytes(dtype, shape, &all).expect("the bytes fill the shape"))
    }

    fn skip(&mut self, x: &str, from: usize, residual: &str) -> String {
        let weights = self.weight(&[from, WIDTH], 0.0, 0.3);
        let product = self.plain("MatMul", &[x, &weights]);
        let [gamma, beta, bias] = [1.0, 0.0, 0.0].map(|middle| self.weight(&[WIDTH], middle, 0.1));
        let inputs = [&*product, residual, &gamma, &beta, &bias];
        // Only the first is read.
        self.node("com.microsoft.SkipLayerNormalization", &inputs, |node| node.outputs(4))
    }

    /// To bytes and back.
    fn rounded(&mut self, x: &str) -> String {
        let [scale, zero] =
            [Tensor::scalar(0.05_f32), Tensor::scalar(100_u8)].map(|it| self.constant(it));
        let codes = self.plain("QuantizeLinear", &[x, &scale, &zero]);
        self.plain("DequantizeLinear", &[&codes, &scale, &zero])
    }

    fn dequantised(&mut self, shape: &[usize]) -> String {
        let (codes, scales) =
            (self.bytes(DType::I8, shape), self.weight(&shape[..1], 0.002, 0.001));
        self.node("DequantizeLinear", &[&codes, &scales], |node| node.attr("axis", 0))
    }
}

/// From `ids` and `mask` to `hidden`. Only the number of a mask's ones counts.
pub fn fused_encoder(dtype: DType) -> Graph {
    let input = |graph: Graph, name| graph.input(name, DType::I64, ["batch", "length"]);
    let mut model =
        Builder { dtype, ..Builder::new(["ids", "mask"].into_iter().fold(Graph::new(), input)) };
    let [words, positions, segments] =
        [TOKENS, 32, 2].map(|rows| model.weight(&[rows, WIDTH], 0.0, 1.0));
    let [gamma, beta] = [1.0, 0.0].map(|middle| model.weight(&[WIDTH], middle, 0.1));
    let inputs = ["ids", "mask", &words, &positions, &segments, &gamma, &beta, "mask"];
    let mut x =
        model.node("com.microsoft.EmbedLayerNormalization", &inputs, |node| node.outputs(2));
    let lengths = format!("{x}.1");
    for _ in 0..LAYERS {
        let (weights, bias) =
            (model.weight(&[WIDTH, 3 * WIDTH], 0.0, 0.3), model.weight(&[3 * WIDTH], 0.0, 0.1));
        let inputs = [&*x, &weights, &bias, &lengths];
        let mixed =
            model.node("com.microsoft.Attention", &inputs, |node| node.attr("num_heads", 2));
        x = model.skip(&mixed, WIDTH, &x);
        let (weights, bias) = (model.weight(&[WIDTH, 64], 0.0, 0.3), model.weight(&[64], 0.0, 0.1));
        let inner = model.plain("MatMul", &[&x, &weights]);
        let inner = model.plain("com.microsoft.BiasGelu", &[&inner, &bias]);
        x = model.skip(&inner, 64, &x);
    }
    model.graph.output("hidden", &x)
}

/// From a small `image` to `y`, through a layer each of static, dynamic and 4-bit quantisation.
pub fn quantised_classifier() -> Graph {
    let shape = [Dim::from("batch"), 3.into(), 32.into(), 32.into()];
    let mut model = Builder::new(Graph::new().input("image", DType::F32, shape));
    let (x, filters) = (model.rounded("image"), model.dequantised(&[WIDTH, 3, 3, 3]));
    let x = model.node("Conv", &[&x, &filters], |node| node.attr("strides", [8, 8]));
    let x = model.rounded(&x);
    let x = model.node("MaxPool", &[&x], |node| node.attr("kernel_shape", [2, 2]));
    let x = model.rounded(&x);
    let x = model.plain("GlobalAveragePool", &[&x]);
    let x = model.plain("Flatten", &[&x]);

    let x = model.node("DynamicQuantizeLinear", &[&x], |node| node.outputs(3));
    let (weights, scale) =
        (model.bytes(DType::I8, &[WIDTH, WIDTH]), model.weight(&[WIDTH], 0.002, 0.001));
    let sums = model.plain("MatMulInteger", &[&x, &weights, &format!("{x}.2")]);
    let sums = model.node("Cast", &[&sums], |node| node.attr("to", 1));
    let scale = model.plain("Mul", &[&format!("{x}.1"), &scale]);
    let x = model.plain("Mul", &[&sums, &scale]);

    let (codes, scales) = (model.bytes(DType::U8, &[10, 2, 8]), model.weight(&[20], 0.1, 0.05));
    let y = model.node("com.microsoft.MatMulNBits", &[&x, &codes, &scales], |node| {
        node.attr("K", WIDTH as i64).attr("N", 10).attr("block_size", 16)
    });
    model.graph.output("y", &y)
}
