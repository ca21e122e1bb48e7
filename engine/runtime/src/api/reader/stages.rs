//! The stages that hold no items.

use super::{Feed, Stage};
use crate::base::{Error, Result};
use crate::operator::host::derive_seed;
use crate::tensor::Tensors;
use crate::tensor::span;

pub(super) struct Map<F> {
    pub(super) before: Box<dyn Stage>,
    pub(super) change: F,
}

impl<F: FnMut(Tensors) -> Result<Tensors> + Send> Stage for Map<F> {
    fn next(&mut self, feed: Feed<'_>) -> Result<Option<Tensors>> {
        let Some(mut item) = self.before.next(feed)? else { return Ok(None) };
        let span = item.span.take();
        let changed = (self.change)(item).map_err(|error| span::blame(span.as_ref(), error))?;
        Ok(Some(Tensors { span, ..changed }))
    }

    fn restart(&mut self, pass: u64) -> Result<()> {
        self.before.restart(pass)
    }
}

pub(super) struct Repeat {
    before: Box<dyn Stage>,
    times: usize,
    pass: u64,
    rounds_ended: usize,
}

impl Repeat {
    pub(super) fn new(before: Box<dyn Stage>, times: usize) -> Self {
        Self { before, times, pass: 0, rounds_ended: 0 }
    }
}

impl Stage for Repeat {
    fn next(&mut self, feed: Feed<'_>) -> Result<Option<Tensors>> {
        if self.times == 0 {
            return Ok(None);
        }
        let item = self.before.next(feed)?;
        if item.is_some() || self.rounds_ended + 1 == self.times {
            return Ok(item);
        }
        self.rounds_ended += 1;
        self.before.restart(derive_seed(self.pass, self.rounds_ended as u64))?;
        // An empty round ends the pass, which might otherwise never end.
        self.before.next(feed)
    }

    fn restart(&mut self, pass: u64) -> Result<()> {
        (self.pass, self.rounds_ended) = (pass, 0);
        self.before.restart(pass)
    }
}

/// Stands in for a stage that was asked for wrongly.
pub(super) struct Refusal(pub(super) Error);

impl Stage for Refusal {
    fn next(&mut self, _: Feed<'_>) -> Result<Option<Tensors>> {
        Err(self.0.clone())
    }

    fn restart(&mut self, _: u64) -> Result<()> {
        Err(self.0.clone())
    }
}
