//! The sources that are not files.

use super::{Feed, Stage};
use crate::api::Predictor;
use crate::base::{Error, Result, ensure, list};
use crate::graph::Input;
use crate::tensor::{Tensor, Tensors};

/// An iterator that cannot be made again.
pub(super) struct Once<I> {
    records: I,
    is_begun: bool,
}

impl<I> Once<I> {
    pub(super) fn new(records: I) -> Self {
        Self { records, is_begun: false }
    }
}

impl<I: Iterator<Item = Result<Tensors>> + Send> Stage for Once<I> {
    fn next(&mut self, _: Feed<'_>) -> Result<Option<Tensors>> {
        self.is_begun = true;
        self.records.next().transpose()
    }

    fn restart(&mut self, _: u64) -> Result<()> {
        let why = "an iterator can be read only once; for more passes use `Reader::from_fn`";
        if self.is_begun { Err(Error::misuse(why)) } else { Ok(()) }
    }
}

/// An iterator for each pass.
pub(super) struct Reopened<F, I: IntoIterator> {
    open: F,
    records: Option<I::IntoIter>,
}

impl<F, I: IntoIterator> Reopened<F, I> {
    pub(super) fn new(open: F) -> Self {
        Self { open, records: None }
    }
}

impl<F, I> Stage for Reopened<F, I>
where
    F: FnMut() -> I + Send,
    I: IntoIterator<Item = Result<Tensors>, IntoIter: Send>,
{
    fn next(&mut self, _: Feed<'_>) -> Result<Option<Tensors>> {
        self.records.get_or_insert_with(|| (self.open)().into_iter()).next().transpose()
    }

    fn restart(&mut self, _: u64) -> Result<()> {
        self.records = None;
        Ok(())
    }
}

/// The runs of a graph that starts at a plugin's source.
pub(super) struct Runs {
    original: Predictor,
    /// This pass's clone. It is made by whoever reads first, who may be an operator.
    clone: Option<Predictor>,
}

impl Runs {
    pub(super) fn new(predictor: &Predictor) -> Result<Self> {
        let inputs = predictor.inputs();
        ensure!(
            inputs.is_empty(),
            "a graph that is read from takes no inputs, but this one takes {}",
            list(inputs.iter().map(Input::name))
        );
        ensure!(
            predictor.ordered_node().is_some(),
            "a graph that is read from needs a source: an operator with ordered state"
        );
        Ok(Self { original: predictor.clone(), clone: None })
    }
}

impl Stage for Runs {
    fn next(&mut self, _: Feed<'_>) -> Result<Option<Tensors>> {
        let predictor = self.clone.get_or_insert_with(|| self.original.clone());
        match predictor.run(None::<(&str, Tensor)>) {
            Err(error) if error.is_end_of_data() => Ok(None),
            record => record.map(Some),
        }
    }

    fn restart(&mut self, _: u64) -> Result<()> {
        self.clone = None;
        Ok(())
    }
}
