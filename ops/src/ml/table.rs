//! Lists of labels or keys, whose type is the node's choice: reading them by position, and finding
//! the position of an item.

use std::collections::HashMap;

use opweave_plugin::{Call, DType, Error, Node, Result, TensorRef, ensure};

use super::{floats, ints, strings};
use crate::support::number::{FLOATS, Number};
use crate::support::wide;

/// Integers, floats or strings. The numbers are widened from the type beside them.
#[derive(Clone)]
pub(crate) enum Items {
    Ints(DType, Vec<i64>),
    Floats(DType, Vec<f64>),
    Strings(Vec<Vec<u8>>),
}

impl Items {
    /// The only list that a node sets among these attributes, whose names tell their kinds.
    pub(crate) fn one_of(node: &Node<'_>, names: &[&str]) -> Result<Self> {
        let mut lists = vec![];
        for name in names {
            lists.push(match name {
                _ if name.contains("string") => Self::Strings(strings(node, name)?),
                _ if name.contains("int") => Self::Ints(DType::I64, ints(node, name)?),
                _ if name.contains("float") => Self::Floats(
                    DType::F32,
                    floats(node, name)?.into_iter().map(f64::from).collect(),
                ),
                _ => node.tensor_attr(name)?.map_or(Ok(Self::Strings(vec![])), Self::of)?,
            });
        }
        lists.retain(|list| list.len() > 0);
        ensure!(lists.len() == 1, "exactly one of `{}` must have items", names.join("`, `"));
        Ok(lists.remove(0))
    }

    pub(crate) fn of(tensor: TensorRef<'_>) -> Result<Self> {
        Ok(match tensor.dtype() {
            DType::String => Self::Strings(tensor.strings()?.iter().map(Vec::from).collect()),
            dtype if FLOATS.contains(&dtype) => Self::Floats(dtype, widened(tensor)?),
            dtype => Self::Ints(dtype, widened(tensor)?),
        })
    }

    pub(crate) fn dtype(&self) -> DType {
        match *self {
            Self::Ints(dtype, _) | Self::Floats(dtype, _) => dtype,
            Self::Strings(_) => DType::String,
        }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Ints(_, items) => items.len(),
            Self::Floats(_, items) => items.len(),
            Self::Strings(items) => items.len(),
        }
    }

    /// Appends whichever of these is of the list's kind.
    pub(crate) fn push(&mut self, int: i64, float: f64, string: &[u8]) {
        match self {
            Self::Ints(_, items) => items.push(int),
            Self::Floats(_, items) => items.push(float),
            Self::Strings(items) => items.push(string.into()),
        }
    }

    /// Sets the first output to the items at these positions.
    pub(crate) fn output(&self, call: &Call<'_>, shape: &[usize], positions: &[u64]) -> Result<()> {
        fn pick<'c, T: Number>(call: &'c Call<'_>, items: &[T], at: &[u64]) -> Result<&'c [T]> {
            let picked = call.scratch(at.len())?;
            picked.iter_mut().zip(at).for_each(|(to, &at)| *to = items[at as usize]);
            Ok(picked)
        }
        let dtype = self.dtype();
        match self {
            Self::Ints(_, items) => {
                wide::write(call, 0, dtype, shape, pick(call, items, positions)?)
            }
            Self::Floats(_, items) => {
                wide::write(call, 0, dtype, shape, pick(call, items, positions)?)
            }
            Self::Strings(items) => {
                call.output_strings(0, shape, positions.iter().map(|&at| &items[at as usize]))
            }
        }
    }
}

/// The numbers of a tensor, converted.
pub(super) fn widened<T: Number>(tensor: TensorRef<'_>) -> Result<Vec<T>> {
    let mut numbers = vec![T::default(); tensor.len()];
    wide::read(tensor, &mut numbers).map(|()| numbers)
}

/// Which position stands for an item that a list has several times.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Repeats {
    First,
    Last,
}

/// The position of each item of a list. All NaNs are one item, and so are both zeros.
pub(crate) struct Index {
    dtype: DType,
    numbers: HashMap<u64, u64>,
    strings: HashMap<Vec<u8>, u64>,
    /// The position of what is not in the list, which is the list's length.
    pub(crate) absent: u64,
}

impl Index {
    pub(crate) fn new(items: &Items, repeats: Repeats) -> Self {
        let (mut numbers, mut strings, len) = (HashMap::new(), HashMap::new(), items.len());
        for step in 0..len {
            let at = if repeats == Repeats::Last { step } else { len - 1 - step };
            match items {
                Items::Ints(_, items) => numbers.insert(items[at] as u64, at as u64),
                Items::Floats(_, items) => numbers.insert(float_key(items[at]), at as u64),
                Items::Strings(items) => strings.insert(items[at].clone(), at as u64),
            };
        }
        Self { dtype: items.dtype(), numbers, strings, absent: len as u64 }
    }

    /// Makes NaN equal to nothing.
    pub(super) fn forget_nan(&mut self) {
        if FLOATS.contains(&self.dtype) {
            self.numbers.remove(&float_key(f64::NAN));
        }
    }

    /// The position that stands for each item of the list that the index was made of.
    pub(crate) fn positions(&self, items: &Items) -> Vec<u64> {
        match items {
            Items::Ints(_, items) => items.iter().map(|&item| self.number(item as u64)).collect(),
            Items::Floats(_, items) => items.iter().map(|&x| self.number(float_key(x))).collect(),
            Items::Strings(items) => items.iter().map(|item| self.string(item)).collect(),
        }
    }

    /// The position of each element. Among integers, a float is sought without its fraction.
    pub(crate) fn find<'c>(&self, call: &'c Call<'_>, x: TensorRef<'_>) -> Result<&'c mut [u64]> {
        check_keys(self.dtype, Some(x.dtype()))?;
        let found = call.scratch::<u64>(x.len())?;
        if let Ok(strings) = x.strings() {
            found.iter_mut().zip(strings.iter()).for_each(|(to, x)| *to = self.string(x));
        } else if FLOATS.contains(&self.dtype) || FLOATS.contains(&x.dtype()) {
            let (floats, has_floats) =
                (call.scratch::<f64>(x.len())?, FLOATS.contains(&self.dtype));
            wide::read(x, floats)?;
            for (to, &mut x) in found.iter_mut().zip(floats) {
                *to = match has_floats {
                    true => self.number(float_key(x)),
                    false if x.is_finite() => self.number(x as i64 as u64),
                    false => self.absent,
                };
            }
        } else {
            let ints = call.scratch::<i64>(x.len())?;
            wide::read(x, ints)?;
            found.iter_mut().zip(ints).for_each(|(to, x)| *to = self.number(*x as u64));
        }
        Ok(found)
    }

    fn number(&self, key: u64) -> u64 {
        self.numbers.get(&key).map_or(self.absent, |&at| at)
    }

    fn string(&self, key: &[u8]) -> u64 {
        self.strings.get(key).map_or(self.absent, |&at| at)
    }
}

fn float_key(x: f64) -> u64 {
    if x.is_nan() { u64::MAX } else { (x + 0.0).to_bits() }
}

/// Refuses to look for strings among numbers, or the reverse.
pub(crate) fn check_keys(keys: DType, sought: Option<DType>) -> Result<()> {
    match sought.filter(|&sought| (sought == DType::String) != (keys == DType::String)) {
        Some(sought) => {
            Err(Error::invalid(format_args!("cannot look up {sought} among keys of type {keys}")))
        }
        None => Ok(()),
    }
}
