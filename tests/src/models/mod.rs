//! Small models of the usual kinds, made with the graph builder and seeded weights.

pub mod optimised;
pub mod transformers;

use opweave::{DType, Dim, Graph, Node, Tensor, Tensors, bf16, f16};

/// The words that [`word2vec`] knows.
pub const VOCABULARY: usize = 2073;
const WORDS: [&str; 4] = ["first", "second", "third", "fourth"];

/// Seeded numbers, from a xorshift generator.
pub struct Random(u64);

impl Random {
    /// The generator for a seed.
    pub fn new(seed: u64) -> Self {
        Self(seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1)
    }

    /// A number below `end`.
    pub fn below(&mut self, end: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        (self.0 >> 32) as usize % end
    }

    /// A tensor of numbers that are uniform within `spread` of `middle`.
    pub fn tensor(&mut self, shape: &[usize], middle: f32, spread: f32) -> Tensor {
        let next = |_| middle + spread * (self.below(1 << 20) as f32 / (1 << 19) as f32 - 1.0);
        let elements = (0..shape.iter().product()).map(next).collect();
        Tensor::new(shape, elements).expect("the elements fill the shape")
    }
}

/// A tensor of `f32` in another type of floats.
pub fn narrowed(tensor: &Tensor, dtype: DType) -> Tensor {
    let (shape, all) = (tensor.shape(), tensor.data().expect("it is f32").iter().copied());
    let narrowed = match dtype {
        DType::F16 => Tensor::new(shape, all.map(f16::from_f32).collect()),
        DType::BF16 => Tensor::new(shape, all.map(bf16::from_f32).collect()),
        _ => Ok(tensor.clone()),
    };
    narrowed.expect("the elements fill the shape")
}

/// A graph under construction, whose nodes are named by number.
struct Builder {
    graph: Graph,
    random: Random,
    count: usize,
    /// That of the weights.
    dtype: DType,
}

impl Builder {
    fn new(graph: Graph) -> Self {
        Self { graph, random: Random::new(1), count: 0, dtype: DType::F32 }
    }

    fn add(&mut self, add: impl FnOnce(Graph, &str) -> Graph) -> String {
        self.count += 1;
        let name = format!("v{}", self.count);
        self.graph = add(std::mem::take(&mut self.graph), &name);
        name
    }

    fn weight(&mut self, shape: &[usize], middle: f32, spread: f32) -> String {
        let tensor = self.random.tensor(shape, middle, spread);
        self.constant(narrowed(&tensor, self.dtype))
    }

    fn constant(&mut self, tensor: impl Into<Tensor>) -> String {
        self.add(|graph, name| graph.constant(name, tensor))
    }

    fn node(&mut self, operator: &str, inputs: &[&str], set: impl FnOnce(Node) -> Node) -> String {
        self.add(|graph, name| graph.node(set(Node::new(name, operator).inputs(inputs.to_vec()))))
    }

    fn plain(&mut self, operator: &str, inputs: &[&str]) -> String {
        self.node(operator, inputs, |node| node)
    }

    fn dense(&mut self, x: &str, from: usize, to: usize) -> String {
        let weights = self.weight(&[from, to], 0.0, (3.0 / from as f32).sqrt());
        let (product, bias) = (self.plain("MatMul", &[x, &weights]), self.weight(&[to], 0.0, 0.1));
        self.plain("Add", &[&product, &bias])
    }

    /// A convolution and its batch normalisation.
    fn conv(&mut self, x: &str, [from, to, side, stride]: [usize; 4]) -> String {
        let spread = (3.0 / (from * side * side) as f32).sqrt();
        let weights = self.weight(&[to, from, side, side], 0.0, spread);
        let y = self.node("Conv", &[x, &weights], |node| {
            node.attr("strides", [stride as i64; 2]).attr("pads", [side as i64 / 2; 4])
        });
        let [scale, bias, mean, variance] =
            [0.8, 0.0, 0.0, 1.0].map(|middle| self.weight(&[to], middle, 0.1));
        self.plain("BatchNormalization", &[&y, &scale, &bias, &mean, &variance])
    }

    fn classify(mut self, x: &str, from: usize, classes: usize) -> Graph {
        let logits = self.dense(x, from, classes);
        let probabilities = self.plain("Softmax", &[&logits]);
        self.graph.output("probabilities", &probabilities)
    }
}

/// An n-gram model: the next word's probabilities after four words, which share one embedding.
pub fn word2vec() -> Graph {
    let input = |graph: Graph, word| graph.input(word, DType::I64, ["batch"]);
    let mut model = Builder::new(WORDS.into_iter().fold(Graph::new(), input));
    let embedding = model.weight(&[VOCABULARY, 32], 0.0, 1.0);
    let vectors = WORDS.map(|word| model.plain("Gather", &[&embedding, word]));
    let context =
        model.node("Concat", &vectors.each_ref().map(String::as_str), |node| node.attr("axis", 1));
    let hidden = model.dense(&context, 4 * 32, 256);
    let hidden = model.plain("Sigmoid", &[&hidden]);
    model.classify(&hidden, 256, VOCABULARY)
}

/// A batch for [`word2vec`].
pub fn words(seed: u64, batch: usize) -> Tensors {
    let mut random = Random::new(seed);
    let mut ids = || (0..batch).map(|_| random.below(VOCABULARY) as i64).collect::<Vec<_>>();
    WORDS.map(|word| (word, ids().into())).into()
}

/// ResNet-32 for CIFAR-10: three stages of five residual blocks.
pub fn resnet32() -> Graph {
    let shape = [Dim::from("batch"), 3.into(), 32.into(), 32.into()];
    let mut model = Builder::new(Graph::new().input("image", DType::F32, shape));
    let stem = model.conv("image", [3, 16, 3, 1]);
    let (mut x, mut from) = (model.plain("Relu", &[&stem]), 16);
    for to in [16, 32, 64].into_iter().flat_map(|channels| [channels; 5]) {
        let stride = to / from;
        let inner = model.conv(&x, [from, to, 3, stride]);
        let inner = model.plain("Relu", &[&inner]);
        let inner = model.conv(&inner, [to, to, 3, 1]);
        let shortcut = if stride == 1 { x } else { model.conv(&x, [from, to, 1, stride]) };
        let sum = model.plain("Add", &[&inner, &shortcut]);
        (x, from) = (model.plain("Relu", &[&sum]), to);
    }
    let pooled = model.node("AveragePool", &[&x], |node| node.attr("kernel_shape", [8, 8]));
    let features = model.plain("Flatten", &[&pooled]);
    model.classify(&features, 64, 10)
}

/// A classifier for the same pictures, with a block each of ResNet, MobileNetV3 and ConvNeXt.
pub fn mixed_classifier(dtype: DType) -> Graph {
    let shape = [Dim::from("batch"), 3.into(), 32.into(), 32.into()];
    let mut model = Builder { dtype, ..Builder::new(Graph::new().input("image", dtype, shape)) };
    let x = model.conv("image", [3, 16, 3, 2]);
    let x = model.plain("HardSwish", &[&x]);
    let x =
        model.node("MaxPool", &[&x], |it| it.attr("kernel_shape", [2, 2]).attr("strides", [2, 2]));
    let inner = model.conv(&x, [16, 16, 3, 1]);
    let x = model.plain("Add", &[&inner, &x]);
    let x = model.plain("Relu", &[&x]);

    let weights = model.weight(&[16, 1, 3, 3], 0.0, 0.5);
    let x = model.node("Conv", &[&x, &weights], |it| it.attr("group", 16).attr("pads", [1; 4]));
    let means = model.plain("GlobalAveragePool", &[&x]);
    let gates = model.conv(&means, [16, 16, 1, 1]);
    let gates = model.plain("HardSigmoid", &[&gates]);
    let x = model.plain("Mul", &[&x, &gates]);

    let x = model.node("Transpose", &[&x], |it| it.attr("perm", [0, 2, 3, 1]));
    let scale = model.weight(&[16], 1.0, 0.1);
    let x = model.plain("LayerNormalization", &[&x, &scale]);
    let x = model.dense(&x, 16, 24);
    let (x, axes) = (model.plain("Gelu", &[&x]), model.constant(vec![1_i64, 2]));
    let features = model.node("ReduceMean", &[&x, &axes], |it| it.attr("keepdims", 0));
    model.classify(&features, 24, 10)
}

/// A batch for [`resnet32`].
pub fn images(seed: u64, batch: usize) -> Tensors {
    [("image", Random::new(seed).tensor(&[batch, 3, 32, 32], 0.0, 1.0))].into()
}
