//! The shuffle stage.

use super::{Feed, Stage};
use crate::base::Result;
use crate::operator::host::derive_seed;
use crate::tensor::Tensors;

pub(super) struct Shuffle {
    before: Box<dyn Stage>,
    window: usize,
    seed: u64,
    pass: u64,
    draws: u64,
    waiting: Vec<Tensors>,
    /// How the stage before has ended. An error comes after the items that came before it.
    end: Option<Result<()>>,
}

impl Shuffle {
    pub(super) fn new(before: Box<dyn Stage>, window: usize, seed: u64) -> Self {
        Self { before, window, seed, pass: 0, draws: 0, waiting: vec![], end: None }
    }
}

impl Stage for Shuffle {
    fn next(&mut self, feed: Feed<'_>) -> Result<Option<Tensors>> {
        while self.end.is_none() && self.waiting.len() < self.window {
            match super::guard(|| feed.pull(&mut *self.before)) {
                Ok(Some(item)) => self.waiting.push(item),
                end => self.end = Some(end.map(drop)),
            }
        }
        if self.waiting.is_empty() {
            return self.end.clone().transpose().map(|_| None);
        }
        self.draws += 1;
        let random = derive_seed(derive_seed(self.seed, self.pass), self.draws);
        let chosen = (u128::from(random) * self.waiting.len() as u128) >> 64;
        // A batch of shuffled records has no first and last line.
        Ok(Some(Tensors { span: None, ..self.waiting.swap_remove(chosen as usize) }))
    }

    fn restart(&mut self, pass: u64) -> Result<()> {
        self.waiting.clear();
        (self.pass, self.draws, self.end) = (pass, 0, None);
        self.before.restart(pass)
    }
}
