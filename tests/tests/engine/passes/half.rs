//! Graphs of `f16` and `bf16`, which compute in `f32`.

use opweave::{DType, Engine, Graph, Node, Tensor, Tensors, bf16, f16};
use opweave_tests::models::Random;

use super::{engine, outcome};

fn narrowed(tensor: &Tensor, dtype: DType) -> Tensor {
    let (shape, floats) = (tensor.shape(), tensor.data::<f32>().unwrap().iter().copied());
    match dtype {
        DType::F16 => Tensor::new(shape, floats.map(f16::from_f32).collect()),
        DType::BF16 => Tensor::new(shape, floats.map(bf16::from_f32).collect()),
        _ => Ok(tensor.clone()),
    }
    .unwrap()
}

/// Sixteenths from -1 to 1, which every type holds.
fn sixteenths(random: &mut Random, shape: &[usize]) -> Tensor {
    let numbers = (0..shape.iter().product()).map(|_| random.below(33) as f32 / 16.0 - 1.0);
    Tensor::new(shape, numbers.collect()).unwrap()
}

/// Two dense layers of this width, with a residual connection and a normalisation.
fn layers(dtype: DType, width: usize) -> (Graph, Tensors) {
    let mut random = Random::new(1);
    let mut numbers = |shape: &[usize]| narrowed(&sixteenths(&mut random, shape), dtype);
    let graph = (Graph::new().input("x", dtype, [3, width]))
        .constant("w", numbers(&[width, width]))
        .constant("v", numbers(&[width, width]))
        .constant("b", numbers(&[width]))
        .node(Node::new("product", "MatMul").inputs(["x", "w"]))
        .node(Node::new("biased", "Add").inputs(["product", "b"]))
        .node(Node::new("hidden", "Tanh").inputs(["biased"]))
        .node(Node::new("second", "Gemm").inputs(["hidden", "v", "b"]).attr("transB", 1))
        .node(Node::new("sum", "Add").inputs(["second", "x"]))
        .node(Node::new("y", "LayerNormalization").inputs(["sum", "b"]).outputs(1))
        .output("y", "y");
    (graph, [("x", numbers(&[3, width]))].into())
}

#[test]
fn a_narrow_graph_is_fused_and_rounds_only_its_result() {
    let (graph, inputs) = layers(DType::F32, 70);
    let (nodes, exact) = outcome(&engine(""), &graph, &inputs);
    for dtype in [DType::F16, DType::BF16] {
        let (graph, inputs) = layers(dtype, 70);
        let [widened, stepwise] =
            ["", "half"].map(|skipped| outcome(&engine(skipped), &graph, &inputs));
        assert_eq!(widened.1, narrowed(&exact, dtype));
        assert_eq!(widened.0.len(), nodes.len() + 2, "{:?}", widened.0);
        assert_ne!(stepwise.1, widened.1, "the pass was not left out");
    }
}

#[test]
fn narrow_weights_stay_narrow() {
    let mut config = opweave_tests::config();
    config.memory_limit = 3 << 19; // The two matrices take 1 MiB, or 2 MiB as f32.
    let (engine, [narrow, wide]) =
        (Engine::new(config).unwrap(), [DType::F16, DType::F32].map(|it| layers(it, 512)));
    engine.predictor(narrow.0).unwrap().run(narrow.1).unwrap();
    assert!(engine.predictor(wide.0).is_err());
}

#[test]
fn a_cast_in_the_graph_still_rounds() {
    let graph = (Graph::new().input("x", DType::F32, [1]))
        .node(Node::new("narrow", "Cast").inputs(["x"]).attr("to", 10))
        .node(Node::new("twice", "Add").inputs(["narrow", "narrow"]))
        .node(Node::new("y", "Cast").inputs(["twice"]).attr("to", 1))
        .output("y", "y");
    let (_, y) = outcome(&engine(""), &graph, &[("x", Tensor::from(vec![2049_f32]))].into());
    assert_eq!(y.data::<f32>().unwrap(), [4096.0]);
}

#[test]
fn unique_sees_rounded_numbers() {
    let graph = (Graph::new().input("x", DType::F16, [2]))
        .constant("large", Tensor::scalar(f16::from_f32(2048.0)))
        .node(Node::new("sum", "Add").inputs(["x", "large"]))
        .node(Node::new("y", "Unique").inputs(["sum"]).outputs(1))
        .output("y", "y");
    let x = Tensor::from([0.0, 0.5].map(f16::from_f32).to_vec());
    assert_eq!(outcome(&engine(""), &graph, &[("x", x)].into()).1.shape(), [1]);
}
