//! Whole models, against the CPU.

use std::thread;

use opweave::{Device, Engine, Graph, Predictor, Tensor, Tensors};
use opweave_tests::models::optimised::{fused_encoder, quantised_classifier};
use opweave_tests::models::transformers::{LAYERS, decoder, encoder, sentences, step};
use opweave_tests::models::{images, mixed_classifier, narrowed, resnet32, word2vec, words};
use opweave_tests::{load, plugin, root};

use crate::{FLOATS, GPU, assert_close, predictor_on, threaded};

/// Checks a run on the GPU against one on the CPU, and returns the GPU's predictor and outputs.
fn compare(engine: &Engine, model: Graph, inputs: &Tensors) -> (Predictor, Tensors) {
    compare_within(1e-4, engine, model, inputs)
}

fn compare_within(
    tolerance: f32,
    engine: &Engine,
    model: Graph,
    inputs: &Tensors,
) -> (Predictor, Tensors) {
    let [on_gpu, on_cpu] =
        [GPU, Device::Cpu].map(|device| predictor_on(device, engine, model.clone()).unwrap());
    let [found, expected] = [&on_gpu, &on_cpu].map(|it| it.run(inputs.clone()).unwrap());
    expected.iter().for_each(|(name, tensor)| assert_close(&found[name], tensor, tolerance));
    (on_gpu, found)
}

fn on_cpu(predictor: &Predictor) -> Vec<&str> {
    predictor.placement().filter(|&(_, device)| device != GPU).map(|(name, _)| name).collect()
}

/// Not under the time-out of the other tests, which a simulator on a busy machine can exceed.
fn engine() -> Engine {
    opweave_tests::gpu();
    Engine::new(opweave::Config::default()).unwrap()
}

#[test]
fn word2vec_leaves_only_the_checks_of_its_indices_on_the_cpu() {
    threaded(|engine| {
        let (predictor, _) = compare(engine, word2vec(), &words(1, 5));
        assert_eq!(on_cpu(&predictor), [2, 3, 4, 5].map(|at| format!("v{at}/CheckIndices")));
    });
}

#[test]
fn resnet32_runs_wholly_on_the_gpu_and_gives_cloning_threads_the_same() {
    let (predictor, serial) = compare(&engine(), resnet32(), &images(1, 1));
    assert_eq!(on_cpu(&predictor), [""; 0]);
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| assert_eq!(predictor.clone().run(images(1, 1)).unwrap(), serial));
        }
    });
}

#[test]
fn a_classifier_runs_wholly_on_the_gpu_in_each_type() {
    for (dtype, tolerance) in FLOATS {
        let image = [("image", narrowed(&images(1, 2)["image"], dtype))].into();
        let (predictor, _) =
            compare_within(tolerance / 10.0, &engine(), mixed_classifier(dtype), &image);
        assert_eq!(on_cpu(&predictor), [""; 0]);
    }
}

#[test]
fn an_encoder_is_fused_alike_in_each_type_and_leaves_only_its_positions_on_the_cpu() {
    for (dtype, tolerance) in FLOATS {
        let (predictor, _) =
            compare_within(tolerance, &engine(), encoder(dtype), &sentences(1, [2, 9]));
        // The length, the positions, and the checks of those and of the tokens.
        assert_eq!(on_cpu(&predictor).len(), 5, "{:?}", on_cpu(&predictor));
        // The mask and the embeddings. A layer has 6 products, attention, 2 norms and 4 views.
        assert_eq!(predictor.placement().count() - 5, 7 + 13 * LAYERS, "{dtype}");
    }
}

#[test]
fn an_encoder_that_onnx_runtime_has_fused_leaves_only_its_indices_and_its_mask_on_the_cpu() {
    for (dtype, tolerance) in FLOATS {
        let (predictor, _) =
            compare_within(tolerance, &engine(), fused_encoder(dtype), &sentences(1, [2, 9]));
        let parts = on_cpu(&predictor).into_iter().map(|name| name.split_once('/').unwrap().1);
        let mut parts: Vec<_> = parts.collect();
        parts.sort_unstable();
        let expected = "Cast Cast CheckIndices CheckIndices CheckIndices Equal Gather PaddingMask Range ReduceSum Shape";
        assert_eq!(parts.join(" "), expected);

        let ids = Tensor::new(&[1, 2], vec![3_i64, -1]).unwrap();
        let error =
            predictor.run([("ids", ids), ("mask", Tensor::new(&[1, 2], vec![1_i64; 2]).unwrap())]);
        assert!(error.unwrap_err().message().contains("index -1 is out of range"));
    }
}

#[test]
fn a_quantised_classifier_runs_wholly_on_the_gpu() {
    let (predictor, _) = compare_within(2e-3, &engine(), quantised_classifier(), &images(1, 2));
    assert_eq!(on_cpu(&predictor), [""; 0]);
}

#[test]
fn a_decoder_matches_the_cpu_in_each_type() {
    for (dtype, tolerance) in FLOATS {
        let (engine, mut before) = (engine(), None);
        for tokens in [&[3, 1, 4, 1, 5][..], &[9]] {
            let inputs = step(dtype, tokens, before.as_ref());
            let inputs = inputs.iter().map(|(name, tensor)| (&**name, tensor.clone())).collect();
            let (predictor, outputs) =
                compare_within(2.0 * tolerance, &engine, decoder(dtype), &inputs);
            // Two sizes, two ranges and the causal mask of those, and the check of the tokens.
            assert_eq!(on_cpu(&predictor).len(), 9, "{:?}", on_cpu(&predictor));
            before = Some(outputs);
        }
    }
}

#[test]
#[ignore = "it downloads MiniLM"]
fn minilm_leaves_only_shape_arithmetic_on_the_cpu() {
    let model = Graph::load("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx").unwrap();
    let row = |values: [i64; 8]| Tensor::new(&[1, 8], values.into()).unwrap();
    let inputs = [
        ("input_ids", row([101, 2023, 2003, 1037, 3231, 102, 0, 0])),
        ("attention_mask", row([1, 1, 1, 1, 1, 1, 0, 0])),
        ("token_type_ids", row([0; 8])),
    ];
    let (predictor, _) = compare(&engine(), model, &inputs.into());
    let shapes = ["Shape", "Gather", "Unsqueeze", "Slice"].map(|op| format!("/embeddings/{op}"));
    let (checks, others): (Vec<_>, Vec<_>) =
        on_cpu(&predictor).into_iter().partition(|name| name.ends_with("/CheckIndices"));
    assert_eq!((checks.len(), others), (3, shapes.iter().map(|it| &**it).collect()));
}

#[test]
#[ignore = "it downloads MiniLM"]
fn minilm_is_pooled_by_the_text_plugins_own_kernel() {
    let engine = engine();
    load(&engine, &plugin("text")).unwrap();
    let pipeline = Graph::load(root().join("plugins/examples/text/pipeline.toml")).unwrap();
    let text = Tensor::from_strings(&[2], &["two words", ""]).unwrap();
    let (predictor, _) = compare(&engine, pipeline, &[("text", text)].into());
    assert!(predictor.placement().any(|place| place == ("pool", GPU)));
}
