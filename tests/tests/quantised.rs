//! Plans of quantised graphs: what is fused, that this keeps the results, and what weights cost.

use opweave::{Config, DType, Engine, ErrorKind, Graph, Node, Result, Tensor};
use opweave_tests::models::Random;

/// A graph under construction, whose input is `x`.
struct Model {
    graph: Graph,
    x: Tensor,
    random: Random,
    count: usize,
}

/// The scale of the activations.
const STEP: f32 = 0.05;

impl Model {
    fn new(shape: &[usize]) -> Self {
        let (graph, mut random) = (Graph::new(), Random::new(1));
        let x = random.tensor(shape, 0.0, 2.0);
        Self { graph: graph.input("x", DType::F32, shape.iter().copied()), x, random, count: 0 }
    }

    fn add(&mut self, add: impl FnOnce(Graph, &str) -> Graph) -> String {
        self.count += 1;
        let name = format!("v{}", self.count);
        self.graph = add(std::mem::take(&mut self.graph), &name);
        name
    }

    fn constant(&mut self, tensor: Tensor) -> String {
        self.add(|graph, name| graph.constant(name, tensor))
    }

    fn floats(&mut self, shape: &[usize], middle: f32) -> String {
        let tensor = self.random.tensor(shape, middle, middle / 2.0);
        self.constant(tensor)
    }

    fn codes(&mut self, dtype: DType, shape: &[usize]) -> String {
        let end = if matches!(dtype, DType::I4 | DType::U4) { 16 } else { 256 };
        let bytes = (0..shape.iter().product()).map(|_| self.random.below(end) as u8);
        let tensor = Tensor::from_bytes(dtype, shape, &bytes.collect::<Vec<_>>());
        self.constant(tensor.unwrap())
    }

    fn node(&mut self, operator: &str, inputs: &[&str], attrs: &[(&str, i64)]) -> String {
        self.add(|graph, name| {
            let node = Node::new(name, operator).inputs(inputs.to_vec());
            graph.node(attrs.iter().fold(node, |node, &(name, value)| node.attr(name, value)))
        })
    }

    /// Dequantised weights, with scales of this shape.
    fn weights(&mut self, dtype: DType, shapes: [&[usize]; 2], attrs: &[(&str, i64)]) -> String {
        let (w, scale) = (self.codes(dtype, shapes[0]), self.floats(shapes[1], 0.002));
        let zero = self.codes(dtype, shapes[1]);
        self.node("DequantizeLinear", &[&w, &scale, &zero], attrs)
    }

    fn bias(&mut self, len: usize) -> String {
        let bias: Vec<_> = (0..len).map(|_| self.random.below(9000) as i32 - 4500).collect();
        let (bias, scale) = (self.constant(bias.into()), self.floats(&[len], 1e-4));
        self.node("DequantizeLinear", &[&bias, &scale], &[("axis", 0)])
    }

    /// Quantises and dequantises.
    fn rounded(&mut self, x: &str) -> String {
        let [scale, zero] =
            [Tensor::scalar(STEP), Tensor::scalar(-9_i8)].map(|it| self.constant(it));
        let codes = self.node("QuantizeLinear", &[x, &scale, &zero], &[]);
        self.node("DequantizeLinear", &[&codes, &scale, &zero], &[])
    }

    /// The number of nodes that run, and the value `y`.
    fn run(&self, y: &str, skipped: &str, memory_limit: usize) -> Result<(usize, Vec<f32>)> {
        let mut config = Config::default();
        config.skip_passes = skipped.split_terminator(',').map(String::from).collect();
        (config.cpu_threads, config.memory_limit) = (3, memory_limit);
        let predictor = Engine::new(config)?.predictor(self.graph.clone().output("y", y))?;
        let outputs = predictor.run([("x", self.x.clone())])?;
        Ok((predictor.placement().count(), outputs["y"].data()?.to_vec()))
    }

    /// Checks how many nodes are left, and that the passes move no result by more than `error`.
    #[track_caller]
    fn check(&self, y: &str, nodes: usize, error: f32) {
        let [fused, plain] = ["", "all"].map(|skipped| self.run(y, skipped, 1 << 30).unwrap());
        assert_eq!((fused.0, fused.1.len()), (nodes, plain.1.len()));
        let errors: Vec<_> = fused.1.iter().zip(&plain.1).map(|(a, b)| (a - b).abs()).collect();
        assert!(errors.iter().all(|&it| it <= error * 1.001), "{errors:?}");
        assert!(errors.iter().filter(|&&it| it > 1e-3).count() <= errors.len() / 50, "{errors:?}");
        assert!(plain.1.iter().any(|&it| it != plain.1[0]), "the results are all {}", plain.1[0]);
    }
}

#[test]
fn a_convolution_between_quantisers_is_one_integer_kernel() {
    for (w, group) in [([20, 6, 3, 3], 1), ([6, 1, 3, 3], 6)] {
        let mut model = Model::new(&[2, 6, 8, 8]);
        let (x, bias) = (model.rounded("x"), model.bias(w[0]));
        let w = model.weights(DType::I8, [&w, &w[..1]], &[("axis", 0)]);
        let sums = model.node("Conv", &[&x, &w, &bias], &[("group", group)]);
        let active = model.node("Relu", &[&sums], &[]);
        let [plain, active] = [sums.clone(), active].map(|y| model.rounded(&y));
        // Two of the nodes put the channels last, and back.
        model.check(&sums, 4, 1e-4);
        model.check(&plain, 5, STEP);
        model.check(&active, 5, STEP);
    }
}

#[test]
fn products_and_sums_between_quantisers_are_integer_kernels() {
    let mut model = Model::new(&[30, 30]);
    let (x, bias) = (model.rounded("x"), model.bias(30));
    let w = model.weights(DType::U8, [&[30, 30], &[30]], &[("axis", 0)]);
    let flipped = model.node("Transpose", &[&w], &[]);
    let product = model.node("MatMul", &[&x, &flipped], &[]);
    for sums in [
        model.node("Gemm", &[&x, &w, &bias], &[("transB", 1)]),
        model.node("Add", &[&bias, &product], &[]),
        model.node("MatMul", &[&x, &x], &[]),
        model.node("Add", &[&x, &x], &[]),
        model.node("Mul", &[&x, &x], &[]),
    ] {
        let y = model.rounded(&sums);
        model.check(&y, 3, STEP);
    }
}

#[test]
fn scales_that_change_within_a_sum_are_left_to_the_run() {
    let mut model = Model::new(&[1, 6, 6]);
    let x = model.rounded("x");
    for (operator, shape, axis) in [("Conv", &[6, 6, 3][..], 1), ("MatMul", &[6, 6], 0)] {
        let w = model.weights(DType::I8, [shape, &[6]], &[("axis", axis)]);
        let y = model.node(operator, &[&x, &w], &[]);
        model.check(&y, 4, 1e-4);
    }
}

#[test]
fn dynamic_quantisation_ends_in_one_kernel() {
    let mut model = Model::new(&[2, 3, 20]);
    let x = model.add(|graph, name| {
        graph.node(Node::new(name, "DynamicQuantizeLinear").inputs(["x"]).outputs(3))
    });
    let [x, x_scale, x_zero] = [0, 1, 2].map(|output| format!("{x}.{output}"));
    let (w, w_zero) = (model.codes(DType::I8, &[20, 9]), model.codes(DType::I8, &[9]));
    let (w_scale, bias) = (model.floats(&[9], 0.002), model.floats(&[9], 1.0));
    let sums = model.node("MatMulInteger", &[&x, &w, &x_zero, &w_zero], &[]);
    let sums = model.node("Cast", &[&sums], &[("to", 1)]);
    let scale = model.node("Mul", &[&x_scale, &w_scale], &[]);
    let scaled = model.node("Mul", &[&sums, &scale], &[]);
    let y = model.node("Add", &[&bias, &scaled], &[]);
    model.check(&y, 3, 1e-5);
}

#[test]
fn a_table_that_is_also_a_matrix_is_dequantised_by_neither_reader() {
    let mut model = Model::new(&[1, 40]);
    let table = model.weights(DType::U4, [&[50, 40], &[50, 3]], &[("block_size", 16)]);
    let indices = model.node("ArgMax", &["x"], &[("axis", 1), ("keepdims", 0)]);
    let rows = model.node("Gather", &[&table, &indices], &[]);
    let matrix = model.node("Transpose", &[&table], &[]);
    let y = model.node("MatMul", &[&rows, &matrix], &[]);
    model.check(&y, 3, 1e-6);
}

const WIDTH: usize = 256;
const LAYERS: usize = 16;
const WEIGHTS: usize = LAYERS * WIDTH * WIDTH;

/// Layers whose weights are all dequantised first, as exporters write them.
fn layers(dtype: DType, scales: &[usize], attrs: &[(&str, i64)]) -> (Model, String) {
    let mut model = Model::new(&[1, WIDTH]);
    let weights = [(); LAYERS].map(|()| model.weights(dtype, [&[WIDTH; 2], scales], attrs));
    let y = weights.iter().fold("x".into(), |x: String, w| model.node("MatMul", &[&x, w], &[]));
    (model, y)
}

#[test]
fn weights_take_little_more_than_their_bits() {
    let blocks = [("axis", 0), ("block_size", 32)];
    for ((model, y), bits) in [
        (layers(DType::I8, &[WIDTH], &[]), 8),
        (layers(DType::I4, &[WIDTH / 32, WIDTH], &blocks), 4),
    ] {
        assert_eq!(model.run(&y, "", WEIGHTS * (bits + 2) / 8).unwrap().0, LAYERS);
        let error = model.run(&y, "", WEIGHTS * (bits - 1) / 8).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "the limit must count the weights");
    }
}

#[test]
fn weights_that_are_not_fused_are_dequantised_one_at_a_time() {
    let (model, y) = layers(DType::I8, &[WIDTH], &[]);
    assert_eq!(model.run(&y, "quantised", 2 * WEIGHTS).unwrap().0, 2 * LAYERS);
}
