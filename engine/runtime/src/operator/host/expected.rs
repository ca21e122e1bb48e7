//! Checking a plugin's outputs against its inference, on which the plan relies.

use super::Known;
use crate::base::{Error, Result};
use crate::tensor::Tensor;

/// What was inferred of one output.
#[derive(Clone)]
pub(super) struct Expected {
    /// Its unknown sizes go unchecked, unless they are in `ties`.
    known: Known,
    ties: Vec<Tie>,
}

/// An axis of the output that has the size of an axis of an input.
#[derive(Clone, Copy)]
struct Tie {
    axis: usize,
    input: usize,
    input_axis: usize,
}

impl Expected {
    pub(super) fn new(output: &Known, inputs: &[Option<&Known>]) -> Self {
        let tie = |(axis, &name): (usize, &i64)| {
            inputs.iter().enumerate().filter(|_| name < -1).find_map(|(input, known)| {
                let input_axis =
                    known.as_ref()?.shape.as_ref()?.iter().position(|&it| it == name)?;
                Some(Tie { axis, input, input_axis })
            })
        };
        let ties = output.shape.iter().flatten().enumerate().filter_map(tie).collect();
        Self { known: output.clone(), ties }
    }

    #[inline]
    pub(super) fn check(
        &self,
        name: &str,
        output: &Tensor,
        inputs: &[Option<Tensor>],
    ) -> Result<()> {
        let holds = |tie: &Tie| tie.size(inputs) == output.shape().get(tie.axis).copied();
        match self.known.allows(output) && self.ties.iter().all(holds) {
            true => Ok(()),
            false => Err(self.contradiction(name, output, inputs)),
        }
    }

    #[cold]
    fn contradiction(&self, name: &str, output: &Tensor, inputs: &[Option<Tensor>]) -> Error {
        let mut known = self.known.clone();
        for tie in &self.ties {
            if let Some((shape, size)) = known.shape.as_mut().zip(tie.size(inputs)) {
                shape[tie.axis] = size as i64;
            }
        }
        Error::misuse(format_args!("output `{name}` is {output}, but was inferred as {known}"))
    }
}

impl Tie {
    #[inline]
    fn size(&self, inputs: &[Option<Tensor>]) -> Option<usize> {
        inputs.get(self.input)?.as_ref()?.shape().get(self.input_axis).copied()
    }
}
