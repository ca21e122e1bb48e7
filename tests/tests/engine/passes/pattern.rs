//! Builds graphs as exporters write them, with seeded choices.

use std::f32::consts::{FRAC_1_SQRT_2, SQRT_2};

use opweave::{DType, Dim, Graph, Node, Tensor, Tensors};
use opweave_tests::models::Random;

/// A graph under construction, with an input for each of its own.
pub(super) struct Pattern {
    pub(super) graph: Graph,
    pub(super) inputs: Tensors,
    pub(super) random: Random,
    pub(super) count: usize,
    /// Whether its inputs get NaN and infinities.
    is_spoilt: bool,
}

impl Pattern {
    pub(super) fn new(seed: u64, is_spoilt: bool) -> Self {
        Self {
            graph: Graph::new(),
            inputs: Tensors::default(),
            random: Random::new(seed),
            count: 0,
            is_spoilt,
        }
    }

    /// A constant list of integers.
    pub(super) fn list(&mut self, items: &[i64]) -> String {
        self.constant(items.to_vec())
    }

    pub(super) fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.random.below(options.len())]
    }

    pub(super) fn add(&mut self, add: impl FnOnce(Graph, &str) -> Graph) -> String {
        self.count += 1;
        let name = format!("v{}", self.count);
        self.graph = add(std::mem::take(&mut self.graph), &name);
        name
    }

    /// The first `named` sizes are not known to the plan.
    pub(super) fn input(&mut self, shape: &[usize], named: usize) -> String {
        self.input_with(shape, &Vec::from_iter(0..named))
    }

    /// The sizes of these axes are not known to the plan.
    pub(super) fn input_with(&mut self, shape: &[usize], named: &[usize]) -> String {
        let mut elements = self.random.tensor(shape, 0.0, 2.0).data::<f32>().unwrap().to_vec();
        if self.is_spoilt && !elements.is_empty() {
            let at = self.random.below(elements.len());
            elements[at] = self.pick(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY]);
        }
        let dim = |(axis, &size)| {
            if named.contains(&axis) {
                Dim::Named(format!("{axis}:{size}"))
            } else {
                Dim::Fixed(size)
            }
        };
        let name = self
            .add(|graph, name| graph.input(name, DType::F32, shape.iter().enumerate().map(dim)));
        self.inputs.insert(&name, Tensor::new(shape, elements).unwrap());
        name
    }

    pub(super) fn constant(&mut self, value: impl Into<Tensor>) -> String {
        self.add(|graph, name| graph.constant(name, value))
    }

    pub(super) fn weight(&mut self, shape: &[usize], middle: f32) -> String {
        let tensor = self.random.tensor(shape, middle, 0.5);
        self.constant(tensor)
    }

    pub(super) fn with(
        &mut self,
        operator: &str,
        inputs: &[&str],
        set: impl FnOnce(Node) -> Node,
    ) -> String {
        self.add(|graph, name| graph.node(set(Node::new(name, operator).inputs(inputs.to_vec()))))
    }

    /// The terms of a sum or a product come in either order.
    pub(super) fn node(&mut self, operator: &str, inputs: &[&str]) -> String {
        let mut inputs = inputs.to_vec();
        if matches!(operator, "Add" | "Mul") && self.pick(&[false, true]) {
            inputs.reverse();
        }
        self.with(operator, &inputs, |node| node)
    }

    pub(super) fn by(&mut self, operator: &str, x: &str, number: f32) -> String {
        let number = self.constant(Tensor::scalar(number));
        self.node(operator, &[x, &number])
    }

    /// Reshapes to the first two sizes of `like` and then `rest`, as exporters write that.
    pub(super) fn reshape(&mut self, x: &str, like: &str, rest: &[usize]) -> String {
        let [first, second] = [0_i64, 1].map(|axis| {
            let (shape, axis) = (self.node("Shape", &[like]), self.constant(Tensor::scalar(axis)));
            let (size, front) = (self.node("Gather", &[&shape, &axis]), self.constant(vec![0_i64]));
            self.node("Unsqueeze", &[&size, &front])
        });
        let rest = self.constant(rest.iter().map(|&size| size as i64).collect::<Vec<_>>());
        let (shape, allows_zero) = (
            self.with("Concat", &[&first, &second, &rest], |node| node.attr("axis", 0)),
            self.pick(&[0, 1]),
        );
        self.with("Reshape", &[x, &shape], |node| node.attr("allowzero", allows_zero))
    }

    pub(super) fn gelu(&mut self, x: &str, half: f32) -> String {
        let curve = if self.pick(&[false, true]) {
            let (operator, number) = self.pick(&[("Div", SQRT_2), ("Mul", FRAC_1_SQRT_2)]);
            let argument = self.by(operator, x, number);
            self.node("Erf", &[&argument])
        } else {
            let cube = self.by("Pow", x, 3.0);
            let cube = self.by("Mul", &cube, 0.044_715);
            let sum = self.node("Add", &[x, &cube]);
            let argument = self.by("Mul", &sum, 0.797_884_6);
            self.node("Tanh", &[&argument])
        };
        let (gate, half) = (self.by("Add", &curve, 1.0), self.constant(Tensor::scalar(half)));
        let mut factors = [x, &gate, &half];
        factors.rotate_left(self.random.below(3));
        let product = self.node("Mul", &factors[..2]);
        self.node("Mul", &[&product, factors[2]])
    }

    pub(super) fn activate(&mut self, x: &str) -> String {
        match self.pick(&[
            "Relu",
            "Sigmoid",
            "Tanh",
            "HardSwish",
            "LeakyRelu",
            "Clip",
            "Swish",
            "Gelu",
        ]) {
            "Gelu" => self.gelu(x, 0.5),
            "Swish" => {
                let gate = self.node("Sigmoid", &[x]);
                self.node("Mul", &[x, &gate])
            }
            "Clip" => {
                let [min, max] = [-0.5_f32, 1.0].map(|bound| self.constant(Tensor::scalar(bound)));
                let min = self.pick(&[&*min, ""]);
                self.node("Clip", &[x, min, &max])
            }
            plain => self.node(plain, &[x]),
        }
    }
}
