//! Tensors by name.

use std::ops::Index;
use std::sync::Arc;
use std::{fmt, vec};

use crate::tensor::{Span, Tensor};

/// Named tensors in a fixed order: a run's outputs, a record or a batch. Clones share the elements.
///
/// ```
/// use opweave::{Tensor, Tensors};
///
/// let mut record = Tensors::from([("id", Tensor::scalar(7_i64))]);
/// record.insert("x", vec![0.5_f32, 1.5]);
/// assert_eq!(record["x"].shape(), [2]);
/// ```
#[derive(Clone, Default)]
pub struct Tensors {
    pub(crate) entries: Vec<(Arc<str>, Tensor)>,
    /// Where in a data set they were read.
    pub(crate) span: Option<Span>,
}

impl Tensors {
    /// The tensor of this name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.position(name).map(|at| &self.entries[at].1)
    }

    /// Each tensor with its name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> + Clone {
        self.entries.iter().map(|(name, tensor)| (&**name, tensor))
    }

    /// Replaces the tensor of this name, or else adds it as the last.
    pub fn insert(&mut self, name: &str, tensor: impl Into<Tensor>) {
        match self.position(name) {
            Some(at) => self.entries[at].1 = tensor.into(),
            None => self.entries.push((name.into(), tensor.into())),
        }
    }

    /// Takes out the tensor of this name.
    pub fn remove(&mut self, name: &str) -> Option<Tensor> {
        self.position(name).map(|at| self.entries.remove(at).1)
    }

    /// For what was read from a data set of known size: how much of that had been read, from 0 to 1.
    pub fn progress(&self) -> Option<f32> {
        self.span.as_ref()?.progress
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.entries.iter().position(|(known, _)| **known == *name)
    }
}

impl Index<&str> for Tensors {
    type Output = Tensor;

    /// Panics if no tensor has this name.
    fn index(&self, name: &str) -> &Tensor {
        self.get(name).unwrap_or_else(|| panic!("no tensor is named `{name}`"))
    }
}

/// Of two tensors with one name, the later stays.
impl<N: AsRef<str>> FromIterator<(N, Tensor)> for Tensors {
    fn from_iter<I: IntoIterator<Item = (N, Tensor)>>(entries: I) -> Self {
        let mut tensors = Self::default();
        entries.into_iter().for_each(|(name, tensor)| tensors.insert(name.as_ref(), tensor));
        tensors
    }
}

impl<N: AsRef<str>, const COUNT: usize> From<[(N, Tensor); COUNT]> for Tensors {
    fn from(entries: [(N, Tensor); COUNT]) -> Self {
        entries.into_iter().collect()
    }
}

impl IntoIterator for Tensors {
    type Item = (Arc<str>, Tensor);
    type IntoIter = vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.entries.into_iter()
    }
}

/// The same names and tensors in the same order, wherever they were read.
impl PartialEq for Tensors {
    fn eq(&self, other: &Self) -> bool {
        self.entries == other.entries
    }
}

impl fmt::Debug for Tensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
