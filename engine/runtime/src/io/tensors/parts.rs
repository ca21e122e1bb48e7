//! The arrays that stand for one output in an archive.
//!
//! | Output `y` | Arrays |
//! |---|---|
//! | A tensor | `y` |
//! | A sequence of tensors | `y.0`, `y.1` and so on, or `y.empty` |
//! | A map, or a sequence of maps with equal keys | `y.keys`, and `y` with the values, a row for each map |
//! | None | `y.none` |

use std::sync::Arc;

use parking_lot::Mutex;

use super::spill::{Spill, Spilled};
use super::spool::{ADVICE, Admit, Spool};
use crate::base::{Result, ensure};
use crate::tensor::{DType, Tensor};

pub(super) struct Parts {
    pub(super) name: String,
    /// Which kind of container it is, if any.
    container: Option<DType>,
    spill: Arc<Mutex<Spill>>,
    admit: Admit,
    /// The array that grows with each batch.
    rows: Option<Spool>,
    /// Those of the maps whose values are the rows.
    keys: Option<Tensor>,
    /// The arrays that are complete.
    whole: Vec<Spool>,
}

impl Parts {
    pub(super) fn new(name: &str, first: &Tensor, spill: Arc<Mutex<Spill>>, admit: Admit) -> Self {
        let (name, container) = (name.into(), container(first));
        Self { name, container, spill, admit, rows: None, keys: None, whole: vec![] }
    }

    pub(super) fn push(&mut self, value: &Tensor) -> Result<()> {
        ensure!(
            container(value) == self.container,
            "it is {value}, but of another kind in the first batch; {ADVICE}"
        );
        match value.dtype() {
            DType::None => Ok(()),
            DType::Map => self.push_map(value),
            DType::Sequence => value.items()?.iter().try_for_each(|item| self.push_item(item)),
            _ => self.push_rows(value),
        }
    }

    /// Says that `value` was the only batch, so that it gets no axis that it lacks.
    pub(super) fn keep_shape(&mut self, value: &Tensor) {
        if let Some(rows) = self.rows.as_mut().filter(|_| value.dtype() != DType::Sequence) {
            rows.shape = value.shape().into();
        }
    }

    pub(super) fn finish(mut self) -> Result<Vec<Spool>> {
        if self.rows.is_none() && self.whole.is_empty() {
            let mark = if self.container == Some(DType::None) { "none" } else { "empty" };
            self.push_whole(mark, &Vec::<u8>::new().into())?;
        }
        Ok(self.rows.into_iter().chain(self.whole).collect())
    }

    fn push_item(&mut self, item: &Tensor) -> Result<()> {
        let is_map = item.dtype() == DType::Map;
        ensure!(
            self.whole.is_empty() || is_map == self.keys.is_some(),
            "it holds maps in one batch, and tensors in another; {ADVICE}"
        );
        if is_map {
            self.push_map(item)
        } else {
            self.push_whole(&self.whole.len().to_string(), item)
        }
    }

    fn push_map(&mut self, map: &Tensor) -> Result<()> {
        let (keys, values) = map.entries()?;
        if let Some(first) = &self.keys {
            ensure!(keys == *first, "its maps differ in their keys; write .jsonl");
        } else {
            self.push_whole("keys", &keys)?;
            self.keys = Some(keys);
        }
        self.push_rows(&values.reshape(&[1, values.len()])?)
    }

    fn push_rows(&mut self, tensor: &Tensor) -> Result<()> {
        let tensor = (self.admit)(&self.name, tensor)?;
        let new = || Spool::new((&self.name, &tensor), Spilled::new(&self.spill));
        self.rows.get_or_insert_with(new).push(&tensor)
    }

    fn push_whole(&mut self, suffix: &str, tensor: &Tensor) -> Result<()> {
        let name = format!("{}.{suffix}", self.name);
        let tensor = (self.admit)(&name, tensor)?;
        self.whole.push(Spool::whole((&name, &tensor), Spilled::new(&self.spill))?);
        Ok(())
    }
}

fn container(value: &Tensor) -> Option<DType> {
    Some(value.dtype()).filter(|dtype| dtype.is_container())
}
