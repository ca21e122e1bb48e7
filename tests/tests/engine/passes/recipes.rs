//! The patterns that the rules fuse.

use opweave::Tensor;

use super::pattern::Pattern;

/// Each returns the value to output. A near miss looks much the same, but must not become one node.
pub(super) type Recipe = fn(&mut Pattern, bool) -> String;

pub(super) fn layer_norm(p: &mut Pattern, is_miss: bool) -> String {
    let width = p.pick(&[2, 7, 33]);
    let x = p.input(&[2, width, width], 1);
    let (axis, opset) = (if is_miss { 1_i64 } else { p.pick(&[-1, 2]) }, p.pick(&[13, 18]));
    let mean = |p: &mut Pattern, x: &str| match (opset, p.constant(vec![axis])) {
        (13, _) => p.with("ReduceMean", &[x], |node| node.opset(13).attr("axes", [axis])),
        (_, axes) => p.node("ReduceMean", &[x, &axes]),
    };
    let middle = mean(p, &x);
    let centred = p.node("Sub", &[&x, &middle]);
    let squares = if p.pick(&[false, true]) {
        p.by("Pow", &centred, 2.0)
    } else {
        p.node("Mul", &[&centred, &centred])
    };
    let variance = mean(p, &squares);
    let variance = p.by("Add", &variance, 0.01);
    let deviation = p.node("Sqrt", &[&variance]);
    let (y, scale, bias) =
        (p.node("Div", &[&centred, &deviation]), p.weight(&[width], 1.0), p.weight(&[width], 0.0));
    let y = p.node("Mul", &[&y, &scale]);
    p.node("Add", &[&y, &bias])
}

pub(super) fn gelu(p: &mut Pattern, is_miss: bool) -> String {
    let x = p.input(&[3, 11], 1);
    p.gelu(&x, if is_miss { 0.51 } else { 0.5 })
}

pub(super) fn dense(p: &mut Pattern, is_miss: bool) -> String {
    let [m, k, n] = [p.pick(&[0, 1, 13, 150]), p.pick(&[2, 9, 400]), p.pick(&[2, 17, 300])];
    let (x, bias) = (p.input(&[m, k], 1), p.weight(&[n], 0.0));
    let y = match p.pick(&[None, Some(0), Some(1)]) {
        Some(transposed) => {
            let w = p.weight(&if transposed == 1 { [n, k] } else { [k, n] }, 0.0);
            p.with("Gemm", &[&x, &w, &bias], |node| node.attr("transB", transposed))
        }
        None => {
            let w = p.weight(&[k, n], 0.0);
            let product = p.node("MatMul", &[&x, &w]);
            p.node("Add", &[&product, &bias])
        }
    };
    let residual = if is_miss { p.input(&[m, 1], 1) } else { p.input(&[m, n], 1) };
    let y = p.node("Add", &[&y, &residual]);
    p.activate(&y)
}

pub(super) fn conv(p: &mut Pattern, is_miss: bool) -> String {
    let (channels, groups, side) = p.pick(&[(3, 1, 3), (16, 1, 3), (16, 16, 3), (6, 2, 1)]);
    let shape = [p.pick(&[1, 3]), channels, p.pick(&[1, 9, 30]), 7];
    let (x, w) = (p.input(&shape, 1), p.weight(&[channels, channels / groups, side, side], 0.0));
    let [bias, scale, shift, mean, variance] =
        [0.0, 1.0, 0.0, 0.0, 1.0].map(|middle| p.weight(&[channels], middle));
    let (bias, pads) = (p.pick(&[&*bias, ""]), [side as i64 / 2; 4]);
    let y = p
        .with("Conv", &[&x, &w, bias], |node| node.attr("group", groups as i64).attr("pads", pads));
    let y = p.with("BatchNormalization", &[&y, &scale, &shift, &mean, &variance], |node| {
        node.attr("training_mode", is_miss).outputs(1)
    });
    let y = p.node("Add", &[&y, &x]);
    p.activate(&y)
}

/// With its three reshapes and that of its result, this is five nodes.
pub(super) fn attention(p: &mut Pattern, is_miss: bool) -> String {
    let [batch, tokens, heads, depth] =
        [p.pick(&[1, 2]), p.pick(&[1, 5, 41]), p.pick(&[1, 3]), p.pick(&[2, 20])];
    let [q, k, v] = [[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]].map(|order| {
        let x = p.input(&[batch, tokens, heads * depth], 2);
        let split = p.reshape(&x, &x, &[heads, depth]);
        p.with("Transpose", &[&split], |node| node.attr("perm", order))
    });
    let [q, k] = [q, k].map(|x| if p.pick(&[false, true]) { p.by("Mul", &x, 0.7) } else { x });
    let scores = p.node("MatMul", &[&q, &k]);
    let mut scores = p.by("Div", &scores, 3.0);
    if let Some(shape) = p.pick(&[None, Some(&[batch, 1, 1, tokens][..]), Some(&[tokens, tokens])])
    {
        let mask = p.input(shape, 0);
        scores = p.node("Add", &[&scores, &mask]);
    }
    let weights =
        p.with("Softmax", &[&scores], |node| node.attr("axis", if is_miss { 2 } else { -1 }));
    let mixed = p.node("MatMul", &[&weights, &v]);
    let joined = p.with("Transpose", &[&mixed], |node| node.attr("perm", [0, 2, 1, 3]));
    p.reshape(&joined, &joined, &[heads * depth])
}

/// The second size comes from another tensor in the near miss, where it is not the input's own.
pub(super) fn reshape(p: &mut Pattern, is_miss: bool) -> String {
    let (x, other) = (p.input(&[2, 4, 6], 2), p.input(&[2, 8, 3], 2));
    if is_miss { p.reshape(&x, &other, &[3]) } else { p.reshape(&x, &x, &[3, 2]) }
}

pub(super) fn rms_norm(p: &mut Pattern, is_miss: bool) -> String {
    let width = p.pick(&[2, 7, 70]);
    let (x, other, last) = (p.input(&[2, 3, width], 2), p.input(&[2, 3, width], 2), p.list(&[-1]));
    let x = p.with("Cast", &[&x], |node| node.attr("to", 1));
    let squares = p.by("Pow", if is_miss { &other } else { &x }, 2.0);
    let variance = p.node("ReduceMean", &[&squares, &last]);
    let variance = p.by("Add", &variance, 0.01);
    let (root, one) = (p.node("Sqrt", &[&variance]), p.constant(Tensor::scalar(1_f32)));
    let factors = [p.node("Div", &[&one, &root]), p.node("Reciprocal", &[&root])];
    let (operator, operand) = p.pick(&[("Mul", &factors[0]), ("Mul", &factors[1]), ("Div", &root)]);
    let (y, scale) = (p.node(operator, &[&x, operand]), p.weight(&[width], 1.0));
    p.node("Mul", &[&y, &scale])
}

/// The near miss negates the wrong half.
pub(super) fn rotary(p: &mut Pattern, is_miss: bool) -> String {
    let (half, tokens) = (p.pick(&[1, 4, 20]), p.pick(&[1, 5]));
    let x = p.input(&[2, 3, tokens, 2 * half], 1);
    let [cos, sin] = [(); 2].map(|()| p.input(&[2, 1, tokens, 2 * half], 1));
    let mut halves = [[half as i64, i64::MAX], [0, half as i64]].map(|[start, end]| {
        let axis = p.pick(&[-1, 3]);
        let [start, end, axis] = [start, end, axis].map(|it| p.list(&[it]));
        p.node("Slice", &[&x, &start, &end, &axis])
    });
    halves[usize::from(is_miss)] = p.node("Neg", &[&halves[usize::from(is_miss)]]);
    let turned = p.with("Concat", &[&halves[0], &halves[1]], |node| node.attr("axis", -1));
    let terms = [p.node("Mul", &[&x, &cos]), p.node("Mul", &[&turned, &sin])];
    p.node("Add", &[&terms[0], &terms[1]])
}

/// A decoder's, as PyTorch exports it. The near miss repeats all heads in turn, and not each.
pub(super) fn grouped_attention(p: &mut Pattern, is_miss: bool) -> String {
    let [members, queries, keys] = [p.pick(&[2, 3]), p.pick(&[1, 9]), p.pick(&[1, 40])];
    let q = p.input(&[2, 2 * members, queries, 8], 1);
    let [k, v] = [(); 2].map(|()| {
        let x = p.input_with(&[2, 2, keys, 8], &[0, 2]);
        let shape = p.node("Shape", &[&x]);
        let [batch, tokens] = [0, 2].map(|axis| {
            let axis = p.list(&[axis]);
            p.node("Gather", &[&shape, &axis])
        });
        let shape = |p: &mut Pattern, heads: &[i64]| {
            let (heads, depth) = (p.list(heads), p.list(&[8]));
            p.with("Concat", &[&batch, &heads, &tokens, &depth], |node| node.attr("axis", 0))
        };
        let (axis, heads) =
            if is_miss { (1, [members as i64, 2]) } else { (2, [2, members as i64]) };
        let (axis, asked, open, ones) =
            (p.list(&[axis]), shape(p, &heads), p.list(&[-1; 5]), p.list(&[1; 5]));
        let is_open = p.node("Equal", &[&asked, &open]);
        let (asked, x) =
            (p.node("Where", &[&is_open, &ones, &asked]), p.node("Unsqueeze", &[&x, &axis]));
        let (x, joined) = (p.node("Expand", &[&x, &asked]), shape(p, &[2 * members as i64]));
        p.node("Reshape", &[&x, &joined])
    });
    let k = p.with("Transpose", &[&k], |node| node.attr("perm", [0, 1, 3, 2]));
    let scores = p.node("MatMul", &[&q, &k]);
    let scores = p.by("Mul", &scores, 0.3);
    let seen = (0..queries * keys).map(|_| p.pick(&[false, true, true])).collect();
    let seen = p.constant(Tensor::new(&[queries, keys], seen).unwrap());
    let [hidden, zero] = [f32::NEG_INFINITY, 0.0].map(|it| p.constant(vec![it]));
    let [first, second] = p.pick(&[[&scores, &hidden], [&hidden, &scores]]);
    let scores = p.node("Where", &[&seen, first, second]);
    let weights = p.node("Softmax", &[&scores]);
    let is_nan = p.node("IsNaN", &[&weights]);
    let weights = p.node("Where", &[&is_nan, &zero, &weights]);
    p.node("MatMul", &[&weights, &v])
}

/// Operands of every kind of broadcast. The near miss starts from a smaller result.
pub(super) fn chain(p: &mut Pattern, is_miss: bool) -> String {
    let [rows, columns] = [p.pick(&[2, 40]), p.pick(&[3, 40, 700])];
    let x = p.input(&[2, rows, columns], 1);
    let first = if is_miss { p.input(&[2, rows, 1], 1) } else { x.clone() };
    let start = p.node("Tanh", &[&first]);
    let mut y = p.node("Add", &[&start, &x]);
    for _ in 0..p.pick(&[1, 5]) {
        let shapes = [&[][..], &[columns], &[rows, 1], &[2, 1, columns], &[2, rows, columns]];
        let shape = p.pick(&shapes);
        let (other, operator) = (p.input(shape, 0), p.pick(&["Add", "Sub", "Mul", "Max", "PRelu"]));
        let other = p.pick(&[&other, &other, &start]);
        y = p.node(operator, &[&y, other]);
        let function = p.pick(&["Sin", "Abs", "Elu", "HardSigmoid", "Gelu", "Softplus"]);
        y = p.node(function, &[&y]);
    }
    y
}
