//! Running a sequence of batches, several at once, with the results in order.

use std::collections::VecDeque;
use std::future;
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::api::{Predictor, RunOptions};
use crate::base::{Error, Result};
use crate::exec::PendingRun;
use crate::tensor::Tensors;

/// A clone owns only ordered state, which is refused here beyond one clone. So all runs go through
/// one predictor, and their seeds do not depend on the number of clones.
pub(crate) struct Stream<'p, I> {
    predictor: &'p Predictor,
    batches: I,
    /// Set once they have ended, or anything has failed.
    is_closed: bool,
    /// Whether only a failure of the source closes it.
    pub(super) goes_on: bool,
    clones: usize,
    /// In order. Finished runs wait here for earlier ones, but never more than `clones` of them.
    window: VecDeque<(Tensors, Progress)>,
}

enum Progress {
    Running(PendingRun),
    Ended(Result<Tensors>),
}

impl<'p, I: Iterator<Item = Result<Tensors>>> Stream<'p, I> {
    pub(crate) fn new(predictor: &'p Predictor, batches: I, clones: usize) -> Self {
        Self {
            predictor,
            batches,
            is_closed: false,
            goes_on: false,
            clones,
            window: VecDeque::new(),
        }
    }

    /// Notes the runs that have ended, and counts the others, which will wake `context`.
    fn poll_all(&mut self, context: &mut Context<'_>) -> usize {
        let mut running = 0;
        for (_, progress) in &mut self.window {
            if let Progress::Running(run) = progress
                && !run.is_nested()
                && let Poll::Ready(result) = Pin::new(run).poll(context)
            {
                *progress = Progress::Ended(result);
            }
            self.is_closed |= !self.goes_on && matches!(progress, Progress::Ended(Err(_)));
            running += usize::from(matches!(progress, Progress::Running(_)));
        }
        running
    }

    fn start_next(&mut self) {
        match self.batches.next() {
            None => self.is_closed = true,
            Some(Err(error)) => {
                self.is_closed = true;
                self.window.push_back((Tensors::default(), Progress::Ended(Err(error))))
            }
            Some(Ok(batch)) if self.goes_on && batch.entries.is_empty() => {
                self.window.push_back((batch, Progress::Ended(Ok(Tensors::default()))));
            }
            Some(Ok(batch)) => {
                let run = self.predictor.run_async(batch.clone(), &RunOptions::default());
                self.window.push_back((batch, Progress::Running(run)));
            }
        }
    }

    /// The first batch of the window, once its run has ended or can only be waited for.
    fn poll_front(&mut self, context: &mut Context<'_>) -> Poll<Option<(Tensors, Progress)>> {
        loop {
            let has_room =
                self.poll_all(context) < self.clones && self.window.len() / 2 < self.clones;
            // The source may be slow, or be waiting for this very result.
            let has_result = matches!(self.window.front(), Some((_, Progress::Ended(_))));
            if !has_room || has_result || self.is_closed {
                break;
            }
            self.start_next();
        }
        match self.window.front() {
            Some((_, Progress::Running(run))) if !run.is_nested() => Poll::Pending,
            _ => Poll::Ready(self.window.pop_front()),
        }
    }

    pub(super) fn next_outcome(&mut self) -> Option<(Tensors, Result<Tensors>)> {
        let (batch, progress) = pollster::block_on(future::poll_fn(|it| self.poll_front(it)))?;
        let result = match progress {
            Progress::Ended(result) => result,
            Progress::Running(nested) => nested.wait(),
        };
        Some((batch, result))
    }

    /// Cancels the later runs, and keeps the error as every later answer.
    fn fail(&mut self, error: Error) -> Error {
        self.is_closed = true;
        self.window = [(Tensors::default(), Progress::Ended(Err(error.clone())))].into();
        error
    }
}

impl<I: Iterator<Item = Result<Tensors>>> Iterator for Stream<'_, I> {
    type Item = Result<(Tensors, Tensors)>;

    fn next(&mut self) -> Option<Self::Item> {
        let (batch, result) = self.next_outcome()?;
        Some(match result {
            Ok(outputs) => Ok((batch, outputs)),
            Err(error) => Err(self.fail(batch.blame(error))),
        })
    }
}
