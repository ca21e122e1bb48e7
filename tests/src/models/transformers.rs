//! An encoder and a decoder, in the nodes that exporters write for BERT and for Llama.

use opweave::{DType, Dim, Graph, Node, Tensor, Tensors};

use super::{Builder, Random, narrowed};

/// The tokens that both know.
pub const TOKENS: usize = 50;
/// The decoder's layers. Each has the inputs `past.N.key` and `past.N.value`, and such outputs `present`.
pub const LAYERS: usize = 2;
const HEADS: usize = 2;
const DEPTH: usize = 16;
const WIDTH: usize = HEADS * DEPTH;
const POSITIONS: usize = 32;

impl Builder {
    fn number(&mut self, number: f32) -> String {
        self.constant(narrowed(&Tensor::scalar(number), self.dtype))
    }

    /// An operator on a value and a number.
    fn with(&mut self, operator: &str, x: &str, number: f32) -> String {
        let number = self.number(number);
        self.plain(operator, &[x, &number])
    }

    /// An operator on a value and lists of integers.
    fn by(&mut self, operator: &str, x: &str, lists: &[&[i64]]) -> String {
        let lists: Vec<_> = lists.iter().map(|list| self.constant(list.to_vec())).collect();
        self.plain(
            operator,
            &[x].into_iter().chain(lists.iter().map(|it| &**it)).collect::<Vec<_>>(),
        )
    }

    fn size(&mut self, x: &str, axis: i64) -> String {
        let (shape, axis) = (self.plain("Shape", &[x]), self.constant(Tensor::scalar(axis)));
        self.plain("Gather", &[&shape, &axis])
    }

    fn range(&mut self, start: &str, end: &str) -> String {
        let one = self.constant(Tensor::scalar(1_i64));
        self.plain("Range", &[start, end, &one])
    }

    fn cast(&mut self, x: &str, dtype: DType) -> String {
        let numbers = [(DType::F32, 1), (DType::Bool, 9), (DType::F16, 10), (DType::BF16, 16)];
        let (_, to) = numbers.into_iter().find(|it| it.0 == dtype).expect("it has a number");
        self.node("Cast", &[x], |node| node.attr("to", to))
    }

    fn transpose(&mut self, x: &str, order: [i64; 4]) -> String {
        self.node("Transpose", &[x], |node| node.attr("perm", order))
    }

    fn embed(&mut self, indices: &str, rows: usize, width: usize) -> String {
        let table = self.weight(&[rows, width], 0.0, 1.0);
        self.plain("Gather", &[&table, indices])
    }

    fn heads(&mut self, x: &str) -> String {
        let projected = self.dense(x, WIDTH, WIDTH);
        let split = self.by("Reshape", &projected, &[&[0, 0, HEADS as i64, DEPTH as i64]]);
        self.transpose(&split, [0, 2, 1, 3])
    }

    /// Also adds the result to `x`.
    fn attend(&mut self, x: &str, [q, k, v]: [&str; 3], mask: &str) -> String {
        let k = self.transpose(k, [0, 1, 3, 2]);
        let scores = self.plain("MatMul", &[q, &k]);
        let scores = self.with("Div", &scores, (DEPTH as f32).sqrt());
        let scores = self.plain("Add", &[&scores, mask]);
        let weights = self.plain("Softmax", &[&scores]);
        let mixed = self.plain("MatMul", &[&weights, v]);
        let mixed = self.transpose(&mixed, [0, 2, 1, 3]);
        let mixed = self.by("Reshape", &mixed, &[&[0, 0, WIDTH as i64]]);
        let mixed = self.dense(&mixed, WIDTH, WIDTH);
        self.plain("Add", &[&mixed, x])
    }

    fn by_root_mean_square(&mut self, x: &str) -> String {
        let squares = self.with("Pow", x, 2.0);
        let mean = self.by("ReduceMean", &squares, &[&[-1]]);
        let mean = self.with("Add", &mean, 1e-3);
        let root = self.plain("Sqrt", &[&mean]);
        let (standard, scale) = (self.plain("Div", &[x, &root]), self.weight(&[WIDTH], 1.0, 0.1));
        self.plain("Mul", &[&standard, &scale])
    }

    fn layer_norm(&mut self, x: &str) -> String {
        let mean = self.by("ReduceMean", x, &[&[-1]]);
        let centred = self.plain("Sub", &[x, &mean]);
        let (scaled, bias) = (self.by_root_mean_square(&centred), self.weight(&[WIDTH], 0.0, 0.1));
        self.plain("Add", &[&scaled, &bias])
    }

    fn gelu(&mut self, x: &str) -> String {
        let argument = self.with("Div", x, 2_f32.sqrt());
        let curve = self.plain("Erf", &[&argument]);
        let gate = self.with("Add", &curve, 1.0);
        let gated = self.plain("Mul", &[x, &gate]);
        self.with("Mul", &gated, 0.5)
    }

    fn rotate(&mut self, x: &str, [cos, sin]: [&str; 2]) -> String {
        let half = DEPTH as i64 / 2;
        let [front, back] = [0, half].map(|at| self.by("Slice", x, &[&[at], &[at + half], &[3]]));
        let back = self.plain("Neg", &[&back]);
        let turned = self.node("Concat", &[&back, &front], |node| node.attr("axis", -1));
        let (straight, turned) = (self.plain("Mul", &[x, cos]), self.plain("Mul", &[&turned, sin]));
        self.plain("Add", &[&straight, &turned])
    }
}

/// From `ids` and `mask` to `hidden`.
pub fn encoder(dtype: DType) -> Graph {
    let input = |graph: Graph, name| graph.input(name, DType::I64, ["batch", "length"]);
    let graph = ["ids", "mask"].into_iter().fold(Graph::new(), input);
    let mut model = Builder { dtype, ..Builder::new(graph) };
    let mask = model.by("Unsqueeze", "mask", &[&[1, 2]]);
    let mask = model.cast(&mask, dtype);
    let mask = model.with("Sub", &mask, 1.0);
    let mask = model.with("Mul", &mask, 10_000.0);
    let (zero, length) = (model.constant(Tensor::scalar(0_i64)), model.size("ids", 1));
    let positions = model.range(&zero, &length);
    let (words, places) =
        (model.embed("ids", TOKENS, WIDTH), model.embed(&positions, POSITIONS, WIDTH));
    let mut x = model.plain("Add", &[&words, &places]);
    for _ in 0..LAYERS {
        let [q, k, v] = [(); 3].map(|()| model.heads(&x));
        x = model.attend(&x, [&q, &k, &v], &mask);
        x = model.layer_norm(&x);
        let inner = model.dense(&x, WIDTH, 2 * WIDTH);
        let inner = model.gelu(&inner);
        let inner = model.dense(&inner, 2 * WIDTH, WIDTH);
        x = model.plain("Add", &[&inner, &x]);
        x = model.layer_norm(&x);
    }
    model.graph.output("hidden", &x)
}

/// A batch for the [`encoder`], in which about a quarter of the tokens are masked.
pub fn sentences(seed: u64, shape @ [batch, length]: [usize; 2]) -> Tensors {
    let mut random = Random::new(seed);
    let mut each = |number: &dyn Fn(usize) -> usize| {
        let all = (0..batch * length).map(|_| number(random.below(TOKENS)) as i64);
        Tensor::new(&shape, all.collect()).expect("the elements fill the shape")
    };
    [("ids", each(&|token| token)), ("mask", each(&|token| usize::from(token % 4 > 0)))].into()
}

/// The names of the decoder's cache, without `past` or `present`.
pub fn cache_names() -> impl Iterator<Item = String> {
    (0..LAYERS).flat_map(|layer| ["key", "value"].map(|part| format!(".{layer}.{part}")))
}

fn decoder_inputs(dtype: DType) -> Graph {
    let graph = Graph::new().input("ids", DType::I64, [Dim::from(1), "length".into()]);
    let graph = graph.input("positions", DType::I64, [Dim::from(1), "length".into()]);
    let shape = [Dim::from(1), HEADS.into(), "past".into(), DEPTH.into()];
    let graph = graph.input("mask", DType::I64, [Dim::from(1), "all".into()]);
    cache_names()
        .fold(graph, |graph, name| graph.input(&format!("past{name}"), dtype, shape.clone()))
}

/// From `ids`, `positions`, `mask` and a cache, to `logits` and the longer cache.
pub fn decoder(dtype: DType) -> Graph {
    decoder_in(decoder_inputs(dtype), dtype)
}

/// The same inside a branch, as an exporter merges the first step with the later ones.
pub fn merged_decoder(dtype: DType) -> Graph {
    let branch = || decoder_in(Graph::new(), dtype);
    let choice = Node::new("choice", "If").inputs(["has_cache"]).outputs(1 + 2 * LAYERS);
    let choice = choice.subgraph("then_branch", branch()).subgraph("else_branch", branch());
    let graph = decoder_inputs(dtype).input("has_cache", DType::Bool, [1]).node(choice);
    let names = cache_names().map(|name| format!("present{name}")).chain(["logits".into()]);
    names.enumerate().fold(graph, |graph, (at, name)| graph.output(&name, &format!("choice.{at}")))
}

fn decoder_in(graph: Graph, dtype: DType) -> Graph {
    let mut model = Builder { dtype, ..Builder::new(graph) };
    let (zero, past, all) =
        (model.constant(Tensor::scalar(0_i64)), model.size("past.0.key", 2), model.size("mask", 1));
    let (keys, queries) = (model.range(&zero, &all), model.range(&past, &all));
    let queries = model.by("Unsqueeze", &queries, &[&[1]]);
    let (is_earlier, is_there) =
        (model.plain("LessOrEqual", &[&keys, &queries]), model.cast("mask", DType::Bool));
    let is_seen = model.plain("And", &[&is_earlier, &is_there]);
    let (none, least) = (model.number(0.0), model.number(-10_000.0));
    let mask = model.plain("Where", &[&is_seen, &none, &least]);

    let positions = model.by("Unsqueeze", "positions", &[&[1, 3]]);
    let positions = model.cast(&positions, DType::F32);
    let rates =
        model.constant((0..DEPTH).map(|at| 0.5_f32.powi(at as i32 % 8)).collect::<Vec<_>>());
    let angles = model.plain("Mul", &[&positions, &rates]);
    let [cos, sin] = ["Cos", "Sin"].map(|function| {
        let wide = model.plain(function, &[&angles]);
        model.cast(&wide, dtype)
    });

    let (mut x, mut names) = (model.embed("ids", TOKENS, WIDTH), cache_names());
    for _ in 0..LAYERS {
        let normal = model.by_root_mean_square(&x);
        let [q, k, v] = [(); 3].map(|()| model.heads(&normal));
        let [q, k] = [q, k].map(|it| model.rotate(&it, [&cos, &sin]));
        let [k, v] = [k, v].map(|new| {
            let name = names.next().expect("there are two for each layer");
            let all =
                model.node("Concat", &[&format!("past{name}"), &new], |it| it.attr("axis", 2));
            model.graph = std::mem::take(&mut model.graph).output(&format!("present{name}"), &all);
            all
        });
        x = model.attend(&x, [&q, &k, &v], &mask);
        let normal = model.by_root_mean_square(&x);
        let [gate, up] = [(); 2].map(|()| model.dense(&normal, WIDTH, 2 * WIDTH));
        let open = model.plain("Sigmoid", &[&gate]);
        let gate = model.plain("Mul", &[&gate, &open]);
        let inner = model.plain("Mul", &[&gate, &up]);
        let inner = model.dense(&inner, 2 * WIDTH, WIDTH);
        x = model.plain("Add", &[&x, &inner]);
    }
    let logits = model.dense(&x, WIDTH, TOKENS);
    model.graph.output("logits", &logits)
}

/// The decoder's inputs for some tokens, after the step that gave these outputs, if there was one.
pub fn step(dtype: DType, tokens: &[i64], before: Option<&Tensors>) -> Vec<(String, Tensor)> {
    let empty = || Tensor::from_bytes(dtype, &[1, HEADS, 0, DEPTH], &[]).expect("it is empty");
    let past = before.map_or(0, |outputs| outputs["present.0.key"].shape()[2] as i64);
    let row = |all: Vec<i64>| Tensor::new(&[1, all.len()], all).expect("it is one row");
    let all = past + tokens.len() as i64;
    let rows = [
        ("ids", tokens.into()),
        ("positions", (past..all).collect()),
        ("mask", vec![1; all as usize]),
    ];
    let cache = cache_names().map(|name| {
        (
            format!("past{name}"),
            before.map_or_else(empty, |it| it[&*format!("present{name}")].clone()),
        )
    });
    rows.into_iter().map(|(name, all)| (name.into(), row(all))).chain(cache).collect()
}
