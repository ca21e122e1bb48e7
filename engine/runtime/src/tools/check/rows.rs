//! Whether something is carried from one row of a batch to the next.
//!
//! An operator may well mix its rows, as a softmax over them does. What shows a sum that was never
//! reset is that rows affect only later ones, in every case.

use super::cases::Case;
use super::compare::{difference, elements, floats, from_floats, rebuild};
use super::review::Review;
use crate::tensor::{DType, Tensor};

const MOST_CASES: usize = 8;
const WAYS: usize = 3;

pub(super) fn look(review: &mut Review<'_>) {
    if review.has_ordered_state() {
        return;
    }
    let mut carried = None;
    for given in review.cases.iter().filter(|case| rows(case).is_some()).take(MOST_CASES) {
        let Some(case) = with_several_rows(given) else { continue };
        let Some(outputs) = review.call(&case) else { continue };
        let (Some(count), true) = (rows(&case), review.call(&case).as_ref() == Some(&outputs))
        else {
            continue;
        };
        for (way, row) in (0..WAYS).flat_map(|way| [(way, 0), (way, count - 1)]) {
            let changed = with_other_row(&case, row, way).and_then(|it| review.call(&it));
            let affected = changed.and_then(|it| other_row_affected(&outputs, &it, count, row));
            let Some((output, other)) = affected else { continue };
            if row > 0 || (!given.call.outputs.is_empty() && rows(given) > Some(1)) {
                return;
            }
            carried.get_or_insert((case.showing_values(), output, other));
        }
    }
    if let Some((case, output, row)) = carried {
        // A vector of numbers may be a signal, and ONNX Runtime's operators can have no examples.
        let is_batch = |input: &Tensor| input.shape().len() > 1 || input.dtype() == DType::String;
        let is_fault =
            case.tensors().next().is_some_and(is_batch) && !review.bench.operator.info.open_attrs;
        let finding = format!(
            "it carries something from one row of a batch to the next: row {row} of output `{}` \
             changes with row 0 of the input; if that is meant, state the outputs of an example \
             with several rows",
            review.output_name(output)
        );
        review.tell(is_fault, &case, finding);
    }
}

fn rows(case: &Case) -> Option<usize> {
    let first = case.call.inputs.first()?.as_ref().filter(|first| !first.dtype().is_container());
    first?.shape().first().copied()
}

fn with_several_rows(case: &Case) -> Option<Case> {
    let (count, times) = (rows(case)?, if rows(case)? == 1 { 3 } else { 1 });
    let repeat = |_, input: &Tensor| match input.shape() {
        [first, rest @ ..] if *first == count && !input.dtype().is_container() => {
            rebuild(input, &[&[count * times], rest].concat(), elements(input).repeat(times))
        }
        _ => Ok(input.clone()),
    };
    case.with_inputs(repeat).ok()
}

/// The same call with one row of its first input changed.
fn with_other_row(case: &Case, row: usize, way: usize) -> Option<Case> {
    let (input, count) = (case.tensors().next()?, rows(case)?);
    let width = input.len() / count;
    let (span, mut all) = (row * width..(row + 1) * width, elements(input));
    let changed = if let Some(mut floats) = floats(input) {
        let (factor, term) = [(0.5, 0.25), (1.0, 9.0), (1.0, -9.0)][way];
        floats[span].iter_mut().for_each(|value| *value = *value * factor + term);
        from_floats(input, &floats)
    } else {
        match input.dtype() {
            DType::String => {
                all[span].fill(["a few more words than the rest", "0", "zz"][way].as_bytes())
            }
            // Other integers might be out of range.
            _ if way == 0 => {
                all.copy_within((count - 1 - row) * width..(count - row) * width, span.start)
            }
            _ => {
                let extreme =
                    if way == 1 { all.iter().max() } else { all.iter().min() }.copied()?;
                all[span].fill(extreme);
            }
        }
        rebuild(input, input.shape(), all)
    };
    case.with_input(0, &changed.ok()?)
}

/// The first output with a row other than `row` that differs, and that row.
fn other_row_affected(
    before: &[Tensor],
    after: &[Tensor],
    count: usize,
    row: usize,
) -> Option<(usize, usize)> {
    before.iter().zip(after).enumerate().find_map(|(at, (before, after))| {
        let has_rows = before.shape().first() == Some(&count) && !before.dtype().is_container();
        (has_rows && before.shape() == after.shape()).then_some(())?;
        let (width, pair) = (before.len() / count, [after, before].map(elements));
        let differs = |&other: &usize| {
            let [after, same] = pair
                .each_ref()
                .map(|all| rebuild(before, &[width], all[other * width..][..width].into()));
            after.and_then(|after| Ok(difference(&after, &same?))).is_ok_and(|it| it.is_some())
        };
        Some((at, (0..count).filter(|&other| other != row).find(differs)?))
    })
}
