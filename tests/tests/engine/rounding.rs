//! Results to the last bit, where a tolerance would hide a fault.

use opweave::{DType, Engine, Graph, Node, RunOptions, Tensor};
use opweave_tests::models::Random;
use opweave_tests::threaded;

fn call<const N: usize>(engine: &Engine, node: Node, inputs: [Tensor; N]) -> Vec<u8> {
    let outputs = engine.call(node, inputs, &RunOptions::default()).wait().unwrap();
    outputs.iter().next().unwrap().1.bytes().unwrap().into()
}

#[test]
fn a_cast_to_16_bits_rounds_once() {
    threaded(|engine| {
        for (from, to, bits) in [
            (Tensor::scalar(f32::from_bits(0x3F80_8001)), 16, 0x3F81_u16),
            (Tensor::scalar(1.000_488_281_25_f64.next_up()), 10, 0x3C01),
            (Tensor::scalar((1_i64 << 60) + (1 << 52) + 1), 16, 0x5D81),
        ] {
            assert_eq!(
                call(engine, Node::new("n", "Cast").attr("to", to), [from]),
                bits.to_le_bytes()
            );
        }
    });
}

#[test]
fn a_remainder_of_zero_has_the_sign_of_the_divisor() {
    threaded(|engine| {
        let inputs = [vec![4_f32, -4.0].into(), vec![-2_f32, 2.0].into()];
        assert_eq!(
            call(engine, Node::new("n", "Mod"), inputs),
            [-0_f32, 0.0].map(f32::to_le_bytes).concat()
        );
    });
}

#[test]
fn a_no_data_pixel_changes_only_the_outputs_that_see_it() {
    threaded(|engine| {
        const SIDE: usize = 16;
        let (mut random, shape) = (Random::new(1), [2, 16, SIDE, SIDE]);
        let (clean, w) =
            (random.tensor(&shape, 1.0, 0.2), random.tensor(&[16, 16, 3, 3], 0.0, 0.3));
        let conv = Graph::new().input("x", DType::F32, shape).output("y", "y");
        let conv = conv.node(Node::new("y", "Conv").inputs(["x", "w"]).attr("pads", [1; 4]));
        let constant = engine.predictor(conv.clone().constant("w", w.clone())).unwrap();
        let fed = engine.predictor(conv.input("w", DType::F32, [16, 16, 3, 3])).unwrap();
        let expected = constant.run([("x", clean.clone())]).unwrap();
        for (no_data, row, column) in [(1e9, 5, 6), (-9999.0, 0, 15), (f32::MIN, 8, 8)] {
            let mut x = clean.data::<f32>().unwrap().to_vec();
            x[(19 * SIDE + row) * SIDE + column] = no_data;
            let x = ("x", Tensor::new(&shape, x).unwrap());
            for found in [constant.run([x.clone()]), fed.run([x, ("w", w.clone())])] {
                let found = found.unwrap();
                let pairs = found["y"]
                    .data::<f32>()
                    .unwrap()
                    .iter()
                    .zip(expected["y"].data::<f32>().unwrap());
                for (at, (found, expected)) in pairs.enumerate() {
                    let sees_it =
                        (at / SIDE % SIDE).abs_diff(row) <= 1 && (at % SIDE).abs_diff(column) <= 1;
                    assert!(
                        sees_it || (found - expected).abs() < 1e-4,
                        "{no_data}: {found} at {at}"
                    );
                }
            }
        }
    });
}
