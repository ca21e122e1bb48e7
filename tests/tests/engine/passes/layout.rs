//! Convolutional networks, whose channels go last and stay there.

use opweave::{Node, Tensor};

use super::pattern::Pattern;
use super::{assert_close, engine, outcome};

const CHANNELS: usize = 20;

/// Layers that keep the channels, between two convolutions. The near miss has one that needs them second.
pub(super) fn network(p: &mut Pattern, is_miss: bool) -> String {
    let sizes = p.pick(&[&[33][..], &[9, 16], &[5, 5]]);
    let (axes, named) = (sizes.len(), p.pick(&[0, 1]));
    let x = p.input(&[&[2, 3], sizes].concat(), named);
    let mut x = convolve(p, &x, axes, [3, 1]);
    for _ in 0..4 {
        x = layer(p, &x, axes);
    }
    if is_miss {
        x = p.with("Softmax", &[&x], |node| node.attr("axis", 1));
    }
    convolve(p, &x, axes, [CHANNELS, 1])
}

fn convolve(p: &mut Pattern, x: &str, axes: usize, [channels, groups]: [usize; 2]) -> String {
    let (taps, stride, dilation) = p.pick(&[(1, 1, 1), (3, 1, 1), (3, 1, 1), (5, 2, 1), (3, 1, 2)]);
    let shape = [vec![CHANNELS, channels / groups], vec![taps; axes]].concat();
    let weights =
        p.random.tensor(&shape, 0.0, (shape[1..].iter().product::<usize>() as f32).powf(-0.5));
    let (weights, bias) = (p.constant(weights), p.weight(&[CHANNELS], 0.0));
    p.with("Conv", &[x, &weights, &bias], |node| {
        let node = node.attr("strides", vec![stride; axes]).attr("dilations", vec![dilation; axes]);
        node.attr("group", groups as i64).attr("pads", vec![taps as i64 / 2 * dilation; 2 * axes])
    })
}

fn layer(p: &mut Pattern, x: &str, axes: usize) -> String {
    let (spatial, channel) =
        (Vec::from_iter(2..axes as i64 + 2), [vec![CHANNELS], vec![1; axes]].concat());
    let window =
        |node: Node| node.attr("kernel_shape", vec![3; axes]).attr("pads", vec![1; 2 * axes]);
    match p.random.below(11) {
        0 => convolve(p, x, axes, [CHANNELS, CHANNELS]),
        1 => p.with("MaxPool", &[x], |node| {
            window(node).attr("strides", vec![2; axes]).attr("ceil_mode", 1).outputs(1)
        }),
        2 => {
            let counts = p.pick(&[0, 1]);
            p.with("AveragePool", &[x], |node| window(node).attr("count_include_pad", counts))
        }
        3 => {
            let (list, pool) =
                (p.list(&spatial), p.pick(&["GlobalAveragePool", "GlobalMaxPool", "ReduceMean"]));
            let pooled = p.node(pool, &[x, &list][..if pool == "ReduceMean" { 2 } else { 1 }]);
            let gate = p.node("Sigmoid", &[&pooled]);
            p.node("Mul", &[x, &gate])
        }
        4 => {
            let (activated, numbers) = (p.activate(x), p.weight(&channel, 1.0));
            let operator = p.pick(&["Mul", "Add", "PRelu"]);
            p.node(operator, &[&activated, &numbers])
        }
        5 => {
            let [front, back] = [[0, 7], [7, 99]].map(|[start, end]| {
                let [start, end, axis] = [start, end, 1].map(|it| p.list(&[it]));
                p.node("Slice", &[x, &start, &end, &axis])
            });
            p.with("Concat", &[&back, &front], |node| node.attr("axis", -1 - axes as i64))
        }
        6 => {
            let x = p.node("Relu", &[x]);
            let [scale, shift, mean, variance] =
                [1.0, 0.0, 0.0, 1.0].map(|it| p.weight(&[CHANNELS], it));
            p.with("BatchNormalization", &[&x, &scale, &shift, &mean, &variance], |node| {
                node.outputs(1)
            })
        }
        7 => {
            let (last, first) = (
                [&[0], &spatial[..], &[1]].concat(),
                [0, axes as i64 + 1].into_iter().chain(1..=axes as i64),
            );
            let (x, scale) = (
                p.with("Transpose", &[x], |node| node.attr("perm", last)),
                p.weight(&[CHANNELS], 1.0),
            );
            let y = p.with("LayerNormalization", &[&x, &scale], |node| {
                node.attr("epsilon", 0.1).outputs(1)
            });
            p.with("Transpose", &[&y], |node| node.attr("perm", first.collect::<Vec<_>>()))
        }
        8 => {
            let pads = p.list(&[&[0, 0], &spatial[..], &[0, 0], &vec![1; axes]].concat());
            p.with("Pad", &[x, &pads], |node| node.attr("mode", "edge"))
        }
        9 => {
            let (stride, dilation) = p.pick(&[(1, 1), (2, 1), (2, 3)]);
            let weights = p.random.tensor(&[vec![CHANNELS; 2], vec![3; axes]].concat(), 0.0, 0.1);
            let (weights, bias) = (p.constant(weights), p.weight(&[CHANNELS], 0.0));
            p.with("ConvTranspose", &[x, &weights, &bias], |node| {
                window(node)
                    .attr("strides", vec![stride; axes])
                    .attr("dilations", vec![dilation; axes])
            })
        }
        _ => {
            let shape = p.node("Shape", &[x]);
            let half = p.constant(Tensor::scalar(0.5_f32));
            let halves = p.node("Expand", &[&half, &shape]);
            let (count, axis) = (p.node("Size", &[&halves]), p.list(&[1]));
            let count = p.with("Cast", &[&count], |node| node.attr("to", 1));
            let (sums, share) = (p.node("ReduceSum", &[x, &axis]), p.node("Reciprocal", &[&count]));
            let sums = p.node("Mul", &[&sums, &share]);
            p.node("Sub", &[x, &sums])
        }
    }
}

#[test]
fn a_network_is_transposed_only_at_its_ends_and_keeps_its_result() {
    let [optimising, without, literal] = ["", "layout", "all"].map(engine);
    let added = |nodes: &[String]| nodes.iter().filter(|name| name.ends_with("/Transpose")).count();
    for seed in 0..150 {
        let (is_miss, mut pattern) = (seed % 5 == 0, Pattern::new(seed, seed % 4 == 0));
        let y = network(&mut pattern, is_miss);
        let graph = pattern.graph.output("y", &y);
        let [last, second, plain] = [&optimising, &without, &literal]
            .map(|engine| outcome(engine, &graph, &pattern.inputs));
        assert_close(&last.1, &plain.1, &format!("seed {seed}"));
        assert_close(&second.1, &plain.1, &format!("seed {seed}"));
        assert_eq!(added(&last.0).cmp(&2), is_miss.cmp(&false), "seed {seed}: {:?}", last.0);
        assert_eq!(added(&second.0), 0, "seed {seed}");
    }
}

#[test]
fn a_value_inside_a_network_can_be_an_output() {
    let [optimising, literal] = ["", "all"].map(engine);
    for seed in 0..12 {
        let mut pattern = Pattern::new(seed, false);
        let y = network(&mut pattern, false);
        let graph = (1..=pattern.count).fold(pattern.graph.output("y", &y), |graph, at| {
            graph.output(&format!("o{at}"), &format!("v{at}"))
        });
        let [found, expected] = [&optimising, &literal].map(|engine| {
            engine.predictor(graph.clone()).unwrap().run(pattern.inputs.clone()).unwrap()
        });
        for (name, expected) in expected {
            match expected.data::<f32>() {
                Ok(_) => assert_close(&found[&*name], &expected, &name),
                Err(_) => assert_eq!(found[&*name], expected, "{name}"),
            }
        }
    }
}

#[test]
fn an_error_says_that_the_channels_were_moved() {
    let mut p = Pattern::new(0, false);
    let [a, b] = [9, 10].map(|height| {
        let (x, w) = (p.input_with(&[1, 3, height, 4], &[2]), p.weight(&[CHANNELS, 3, 1, 1], 0.0));
        p.node("Conv", &[&x, &w])
    });
    let y = p.with("Concat", &[&a, &b], |node| node.attr("axis", 1));
    let error = engine("").predictor(p.graph.output("y", &y)).unwrap().run(p.inputs).unwrap_err();
    assert!(error.message().contains("last axis (NHWC): cannot join [1, 9, 4, 20]"), "{error}");
}
