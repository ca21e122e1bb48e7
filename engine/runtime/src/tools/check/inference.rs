//! Whether what an operator infers is what it gives.

use super::bench::Bench;
use super::cases::Case;
use crate::operator::host::Known;
use crate::tensor::Tensor;

/// How much inference is told of the inputs.
#[derive(Clone, Copy)]
enum Knowledge {
    Values,
    Shapes,
    /// Each size is unknown, and has a name of its own.
    Ranks,
    Types,
}

/// Says how inference, with more and less knowledge of a valid call, contradicts its `outputs`.
pub(super) fn contradiction(bench: &Bench, case: &Case, outputs: &[Tensor]) -> Option<String> {
    let levels = [
        (Knowledge::Shapes, ""),
        (Knowledge::Values, " for constant inputs"),
        (Knowledge::Ranks, " for unknown sizes"),
        (Knowledge::Types, " for unknown ranks"),
    ];
    let spec = bench.spec(case).ok()?;
    levels.into_iter().find_map(|(knowledge, when)| {
        // The size that the name `-2 - n` stands for is at `n`.
        let mut named = Vec::new();
        let mut describe = |tensor: &Tensor| describe(tensor, knowledge, &mut named);
        let known: Vec<_> =
            case.call.inputs.iter().map(|input| input.as_ref().map(&mut describe)).collect();
        let known: Vec<_> = known.iter().map(Option::as_ref).collect();
        let inferred = match spec.infer(&bench.engine.0.resources, &known) {
            Ok(inferred) => inferred,
            Err(error) => return Some(format!("its inference fails{when}: {}", error.message())),
        };
        inferred.into_iter().zip(outputs).enumerate().find_map(|(at, (mut known, real))| {
            for size in known.shape.iter_mut().flatten().filter(|size| **size < -1) {
                *size = named.get((-2 - *size) as usize).copied().unwrap_or(-1);
            }
            let name = &bench.operator.output(at).name;
            (!known.allows(real))
                .then(|| format!("it infers {known}{when}, but output `{name}` is {real}"))
        })
    })
}

fn describe(tensor: &Tensor, knowledge: Knowledge, named: &mut Vec<i64>) -> Known {
    let mut known = Known::like(tensor);
    match knowledge {
        Knowledge::Values => known.constant = Some(tensor.clone()),
        Knowledge::Shapes => {}
        Knowledge::Ranks => known.shape.iter_mut().flatten().for_each(|size| {
            named.push(std::mem::replace(size, -2 - named.len() as i64));
        }),
        Knowledge::Types => known.shape = None,
    }
    known
}
