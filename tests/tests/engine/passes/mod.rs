//! The optimised graph against the one as it was written, on seeded patterns and near misses of them.

mod half;
mod layout;
mod pattern;
mod recipes;

use opweave::{DType, Engine, Graph, Node, Tensor, Tensors};
use opweave_tests::models::{Random, images, resnet32, word2vec, words};

use self::pattern::Pattern;
use self::recipes::*;

fn engine(skipped: &str) -> Engine {
    let mut config = opweave_tests::config();
    config.skip_passes.extend(skipped.split_whitespace().map(str::to_owned));
    Engine::new(config).unwrap()
}

/// The nodes that run, and the first output.
fn outcome(engine: &Engine, graph: &Graph, inputs: &Tensors) -> (Vec<String>, Tensor) {
    let predictor = engine.predictor(graph.clone()).unwrap();
    let (_, output) = predictor.run(inputs.clone()).unwrap().into_iter().next().unwrap();
    (predictor.placement().map(|(name, _)| name.into()).collect(), output)
}

fn assert_close(found: &Tensor, expected: &Tensor, case: &str) {
    assert_eq!(found.shape(), expected.shape(), "{case}");
    for (a, b) in found.data::<f32>().unwrap().iter().zip(expected.data::<f32>().unwrap()) {
        let is_close = a == b || (a - b).abs() <= 1e-4 * b.abs().clamp(1.0, f32::MAX);
        assert!(is_close || (a.is_nan() && b.is_nan()), "{case}: {a}, not {b}");
    }
}

#[test]
fn patterns_are_fused_and_near_misses_are_not_and_both_keep_their_results() {
    let recipes: [(&str, Recipe, usize); 10] = [
        ("layer-norm", layer_norm, 1),
        ("gelu", gelu, 1),
        ("epilogue", dense, 1),
        ("batch-norm", conv, 1),
        ("attention", attention, 5),
        ("sizes", reshape, 1),
        ("layer-norm", rms_norm, 1),
        ("rotary", rotary, 1),
        ("attention", grouped_attention, 1),
        ("elementwise", chain, 1),
    ];
    let (whole, literal) = (engine(""), engine("all"));
    for (pass, recipe, nodes) in recipes {
        // The last passes would join what a near miss leaves apart, and add transpositions.
        let later = if pass == "elementwise" { "" } else { "layout elementwise" };
        let (optimising, without) = (engine(later), engine(&format!("{later} {pass}")));
        for seed in 0..90 {
            let (is_miss, is_spoilt, case) =
                (seed % 5 == 0, seed % 3 == 0, format!("{pass}, seed {seed}"));
            let mut pattern = Pattern::new(seed, is_spoilt);
            let y = recipe(&mut pattern, is_miss);
            let graph = pattern.graph.output("y", &y);
            let [fastest, fused, partly, plain] = [&whole, &optimising, &without, &literal]
                .map(|engine| outcome(engine, &graph, &pattern.inputs));
            assert_close(&fused.1, &plain.1, &case);
            assert_close(&fastest.1, &plain.1, &case);
            assert_close(&partly.1, &plain.1, &case);
            assert!(
                if is_miss { fused.0.len() > nodes } else { fused.0.len() == nodes },
                "{case}: {:?}",
                fused.0
            );
            assert!(partly.0.len() > nodes, "{case}: the pass was not left out");
        }
    }
}

#[test]
fn a_value_inside_a_pattern_can_still_be_an_output() {
    let (optimising, literal) = (engine(""), engine("all"));
    for (seed, recipe) in (0..).zip([
        layer_norm,
        gelu,
        dense,
        conv,
        attention,
        rms_norm,
        rotary,
        grouped_attention,
        chain,
    ]) {
        let mut pattern = Pattern::new(seed, false);
        let y = recipe(&mut pattern, false);
        for inner in (1..=pattern.count).map(|number| format!("v{number}")) {
            let graph = pattern.graph.clone().output("y", &y).output("inner", &inner);
            let run = |engine: &Engine| {
                engine.predictor(graph.clone()).unwrap().run(pattern.inputs.clone()).unwrap()
            };
            let (found, expected) = (run(&optimising), run(&literal));
            assert_close(&found["y"], &expected["y"], &inner);
            match expected["inner"].dtype() {
                DType::F32 => assert_close(&found["inner"], &expected["inner"], &inner),
                _ => assert_eq!(found["inner"], expected["inner"], "{inner}"),
            }
        }
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let engines = [1, 3].map(|threads| {
        let mut config = opweave_tests::config();
        config.cpu_threads = threads;
        Engine::new(config).unwrap()
    });
    for (seed, recipe) in (0..60)
        .zip([dense, conv, attention, grouped_attention, chain, layout::network].iter().cycle())
    {
        let mut pattern = Pattern::new(seed, false);
        let y = recipe(&mut pattern, false);
        let graph = pattern.graph.output("y", &y);
        let [one, three] =
            engines.each_ref().map(|engine| outcome(engine, &graph, &pattern.inputs).1);
        assert_eq!(one, three, "seed {seed}");
    }
}

#[test]
fn whole_models_keep_their_results_in_fewer_nodes() {
    for (model, inputs, nodes) in [(word2vec(), words(1, 3), 8), (resnet32(), images(1, 2), 39)] {
        let [fused, plain] = ["", "all"].map(|skipped| outcome(&engine(skipped), &model, &inputs));
        assert_close(&fused.1, &plain.1, "a model");
        assert_eq!(fused.0.len(), nodes, "{:?}", fused.0);
    }
}

#[test]
fn without_winograd_an_outlier_stays_within_its_windows() {
    let mut random = Random::new(1);
    let graph = Graph::new()
        .input("x", DType::F32, [1, 12, 6, 6])
        .constant("w", random.tensor(&[12, 12, 3, 3], 0.0, 1.0))
        .node(Node::new("y", "Conv").inputs(["x", "w"]))
        .output("y", "y");
    let mut x = random.tensor(&[1, 12, 6, 6], 0.0, 1.0).data::<f32>().unwrap().to_vec();
    let mut last_output = |skipped, first| {
        x[0] = first;
        let inputs = [("x", Tensor::new(&[1, 12, 6, 6], x.clone()).unwrap())].into();
        *outcome(&engine(skipped), &graph, &inputs).1.data::<f32>().unwrap().last().unwrap()
    };
    assert_eq!(last_output("winograd", 1e9), last_output("winograd", 0.0));
    assert!((last_output("", 0.0) - last_output("winograd", 0.0)).abs() < 1e-4);
}

#[test]
fn a_size_that_turns_out_to_be_0_keeps_an_axis_of_a_reshape() {
    let graph =
        (Graph::new().input("x", DType::F32, ["n".into(), "n".into(), opweave::Dim::from(4)]))
            .constant("four", vec![4_i64])
            .node(Node::new("n", "Shape").inputs(["x"]).attr("end", 1))
            .node(Node::new("asked", "Concat").inputs(["four", "n", "n"]).attr("axis", 0))
            .node(Node::new("reshaped", "Reshape").inputs(["x", "asked"]))
            .node(Node::new("shape", "Shape").inputs(["reshaped"]))
            .node(Node::new("y", "Neg").inputs(["shape"]))
            .output("y", "y");
    let inputs = [("x", Tensor::new(&[0, 0, 4], Vec::<f32>::new()).unwrap())].into();
    assert_eq!(outcome(&engine(""), &graph, &inputs).1, vec![-4_i64, 0, -4].into());
}
