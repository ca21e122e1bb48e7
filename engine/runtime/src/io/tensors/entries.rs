//! Finding a value among the arrays of an archive. A container has the names that
//! [`parts`](super::parts) gives it.

use super::blame;
use crate::base::{Error, Result, ensure, list};
use crate::graph::Input;
use crate::tensor::{DType, Tensor};

pub(super) struct Entries<'a> {
    pub(super) names: Vec<String>,
    pub(super) read: Box<dyn FnMut(usize) -> Result<Tensor> + 'a>,
}

impl Entries<'_> {
    /// The entry of this name, or the only one.
    pub(super) fn tensor(&mut self, wanted: &str) -> Result<Tensor> {
        let only = (self.names.len() == 1).then_some(0);
        self.at(self.find(wanted).or(only).ok_or_else(|| self.lacks(wanted))?)
    }

    /// The value for an input that is not a plain tensor.
    pub(super) fn value(&mut self, input: &Input) -> Result<Tensor> {
        let name = input.name();
        let has = |suffix: &str| self.find(&format!("{name}.{suffix}")).is_some();
        match (input.dtype(), input.item_types()) {
            _ if has("none") => Ok(Tensor::none()),
            (DType::Sequence, _) if has("empty") => Tensor::sequence(vec![]),
            (DType::Map, _) => Tensor::map(self.keys(name)?, self.named(name)?),
            (DType::Sequence, [DType::Map, ..]) => {
                let (keys, values) = (self.keys(name)?, self.named(name)?);
                let &[rows, width] = values.shape() else {
                    return Err(Error::invalid(format_args!("`{name}` is {values}, not a matrix")));
                };
                ensure!(width > 0, "`{name}` is {values}, so its maps would have no entries");
                let map = |row| Tensor::map(keys.clone(), row_of(&values, row * width, width)?);
                Tensor::sequence((0..rows).map(map).collect::<Result<_>>()?)
            }
            (DType::Sequence, _) => input.convert_items(self.items(name)?),
            _ => self.tensor(name),
        }
    }

    /// The entries `name.0`, `name.1` and so on, or those that NumPy's `savez` numbers.
    fn items(&mut self, name: &str) -> Result<Vec<Tensor>> {
        let numbered = |stem: &str| {
            let number =
                |(at, name): (_, &String)| Some((name.strip_prefix(stem)?.parse().ok()?, at));
            let found: Vec<(usize, _)> = self.names.iter().enumerate().filter_map(number).collect();
            (!found.is_empty()).then_some(found)
        };
        let found = numbered(&format!("{name}.")).or_else(|| numbered("arr_"));
        let mut found = found.ok_or_else(|| self.lacks(&format!("{name}.0")))?;
        found.sort_unstable();
        let item = |(index, (number, at)): (usize, (usize, usize))| {
            ensure!(index == number, "item {index} is missing, or an item is there twice");
            self.at(at)
        };
        found.into_iter().enumerate().map(item).collect()
    }

    fn keys(&mut self, name: &str) -> Result<Tensor> {
        self.named(&format!("{name}.keys"))
    }

    fn named(&mut self, name: &str) -> Result<Tensor> {
        self.at(self.find(name).ok_or_else(|| self.lacks(name))?)
    }

    fn at(&mut self, index: usize) -> Result<Tensor> {
        (self.read)(index).map_err(blame(&self.names[index]))
    }

    fn find(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|entry| entry == name)
    }

    fn lacks(&self, name: &str) -> Error {
        Error::invalid(format_args!("no entry is named `{name}`; there are {}", list(&self.names)))
    }
}

fn row_of(matrix: &Tensor, first: usize, width: usize) -> Result<Tensor> {
    if matrix.dtype() != DType::String {
        return matrix.view(first, &[width]);
    }
    let (offsets, raw) = (matrix.string_offsets()?, matrix.raw()?);
    let string = |pair: &[usize]| &raw[size_of_val(offsets)..][pair[0]..pair[1]];
    let strings: Vec<_> = offsets[first..=first + width].windows(2).map(string).collect();
    Tensor::from_strings(&[width], &strings)
}
