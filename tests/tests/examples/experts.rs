use opweave::{DType, Engine, ErrorKind, Graph, Node, Result, Tensor};
use opweave_tests::{everywhere, here_and_isolated, plugin};

use crate::{assert_error, folder, predictor, run_pipeline};

const EXPERTS: usize = 6;
const INPUTS: usize = 3;
const OUTPUTS: usize = 5;

/// Small whole numbers, whose products are exact.
fn numbers(shape: &[usize]) -> Tensor {
    let numbers = (0..shape.iter().product()).map(|at: usize| (at * at % 23) as f32 - 11.0);
    Tensor::new(shape, numbers.collect()).unwrap()
}

fn route(engine: &Engine, x: &Tensor, expert: &[i64]) -> Result<Tensor> {
    let graph = Graph::new()
        .input_of_any_shape("x", DType::F32)
        .input_of_any_shape("expert", DType::I64)
        .constant("weights", numbers(&[EXPERTS, INPUTS, OUTPUTS]))
        .node(Node::new("y", "experts.Route").inputs(["x", "expert", "weights"]));
    let inputs = [("x", x.clone()), ("expert", expert.to_vec().into())];
    Ok(predictor(engine, "experts", graph.output("y", "y"))?.run(inputs)?["y"].clone())
}

#[test]
fn the_pipeline_prices_each_flat_by_its_city() {
    let arguments = "--data flats.csv --column features=area,rooms";
    let rows = run_pipeline(&folder("experts"), &plugin("experts"), arguments);
    let prices = ["500", "350", "325", "295", "200"].iter().enumerate();
    assert_eq!(rows[5..], prices.map(|(row, p)| format!("[{row}] {p}.0000")).collect::<Vec<_>>());
}

#[test]
fn each_row_meets_its_own_matrix() {
    everywhere(|engine| {
        let weights = numbers(&[EXPERTS, INPUTS, OUTPUTS]);
        let weights = weights.data::<f32>().unwrap().as_chunks::<OUTPUTS>().0;
        for expert in [&[][..], &[4], &[2, 2, 2], &[5, 0, 3, 0, 5, 1, 3, 3, 0]] {
            let x = numbers(&[expert.len(), INPUTS]);
            let mut expected = vec![];
            for (row, &chosen) in x.data::<f32>().unwrap().chunks(INPUTS).zip(expert) {
                let terms = || row.iter().zip(&weights[chosen as usize * INPUTS..]);
                expected
                    .extend((0..OUTPUTS).map(|at| terms().map(|(x, w)| x * w[at]).sum::<f32>()));
            }
            let y = route(engine, &x, expert).unwrap();
            assert_eq!(
                (y.shape(), y.data().unwrap()),
                (&[expert.len(), OUTPUTS][..], &expected[..])
            );
        }
    });
}

#[test]
fn inputs_that_do_not_fit_are_named() {
    here_and_isolated(|engine| {
        for (width, expert, words) in [
            (INPUTS, &[0, 6][..], "no expert 6 among 6"),
            (INPUTS, &[-1, 0], "no expert -1"),
            (INPUTS, &[0], "2 rows, but 1 choices"),
            (4, &[0, 0], "a row has 4 numbers"),
        ] {
            let error = route(engine, &numbers(&[2, width]), expert).unwrap_err();
            assert_error(&error, ErrorKind::InvalidInput, words);
        }
    });
}
