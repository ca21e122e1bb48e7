//! What the closer looks at a plugin's operator share. They start from cases that it has passed.

use std::time::Instant;

use super::bench::{Bench, Feeding, Mishap};
use super::cases::Case;
use super::{Event, gradients, leaks, rows, values};
use crate::base::Result;
use crate::tensor::Tensor;

pub(super) struct Review<'a> {
    pub(super) bench: &'a Bench,
    /// The examples come first, and no input is empty.
    pub(super) cases: &'a [Case],
    report: &'a mut dyn FnMut(Event),
    /// When the current look began.
    start: Instant,
    /// For each: whether it is a fault, its case, and what is wrong.
    findings: Vec<(bool, String, String)>,
    is_stuck: bool,
}

impl<'a> Review<'a> {
    pub(super) fn run(
        bench: &'a Bench,
        cases: &'a [Case],
        report: &'a mut dyn FnMut(Event),
    ) -> Vec<(bool, String, String)> {
        let (start, findings) = (Instant::now(), vec![]);
        let mut review = Self { bench, cases, report, start, findings, is_stuck: false };
        for look in [leaks::look, rows::look, gradients::look, values::look] {
            review.start = Instant::now();
            look(&mut review);
        }
        review.findings
    }

    /// Returns `None` if there is no time for it, or it has damaged memory.
    pub(super) fn try_call(
        &mut self,
        case: &Case,
        feeding: Feeding,
    ) -> Option<Result<Vec<Tensor>>> {
        if self.is_stuck || self.start.elapsed() > self.bench.patience {
            return None;
        }
        (self.report)(Event::Calling(case.to_string()));
        match self.bench.call(case, feeding) {
            Ok(outputs) => return Some(Ok(outputs)),
            Err(Mishap::Refused(error)) => return Some(Err(error)),
            Err(Mishap::Fault(fault)) => self.tell(true, case, fault),
            Err(Mishap::Stuck(fault)) => {
                self.is_stuck = true;
                self.tell(true, case, fault);
            }
        }
        None
    }

    /// The outputs of a call that no earlier one can affect.
    pub(super) fn call(&mut self, case: &Case) -> Option<Vec<Tensor>> {
        let feeding = if self.bench.operator.info.pure { Feeding::Again } else { Feeding::Plain };
        self.try_call(case, feeding)?.ok()
    }

    pub(super) fn tell(&mut self, is_fault: bool, case: &Case, finding: String) {
        self.findings.push((is_fault, case.to_string(), finding));
    }

    pub(super) fn output_name(&self, at: usize) -> &'a str {
        &self.bench.operator.output(at).name
    }

    pub(super) fn has_ordered_state(&self) -> bool {
        let kernel = self.bench.operator.kernel(opweave_abi::DEVICE_CPU);
        kernel.is_some_and(|kernel| kernel.state == opweave_abi::STATE_ORDERED)
    }

    /// Whether an example states such an output, which is then meant.
    pub(super) fn is_stated(&self, is_such: impl Fn(&Tensor) -> bool) -> bool {
        self.bench
            .operator
            .examples
            .iter()
            .flatten()
            .flat_map(|example| &example.outputs)
            .any(is_such)
    }
}
