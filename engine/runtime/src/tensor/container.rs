//! Sequences, maps and the optional value that is not there.
//!
//! A container is a tensor of rank 1 whose storage owns other tensors. Sequences that grew from one
//! another share a list, of which each sees as many items as its shape says.

use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;

use super::memory::{Allocation, Pool, Reservation, Storage};
use super::{DType, Tensor};
use crate::base::{Error, Result, ensure};

#[derive(Default)]
struct Parts {
    list: Vec<Tensor>,
    /// Whether `list` is the keys and the matrix of a sequence of maps, and not its items.
    is_table: bool,
    /// Counts the growth of a list against the memory limit.
    reserved: Vec<Reservation>,
}

impl Parts {
    fn get(&self, index: usize) -> Result<Tensor> {
        match &self.list[..] {
            [keys, values] if self.is_table => {
                Tensor::map(keys.clone(), values.view(index * keys.len(), &[keys.len()])?)
            }
            list => Ok(list[index].clone()),
        }
    }
}

impl Tensor {
    /// A sequence of tensors of one type, or of maps. Nothing is copied.
    ///
    /// ```
    /// use opweave::{DType, Tensor};
    ///
    /// let scores = Tensor::map(Tensor::from(vec![7_i64, 9]), Tensor::from(vec![0.25_f32, 0.75]))?;
    /// let rows = Tensor::sequence(vec![scores])?;
    /// assert_eq!((rows.dtype(), rows.len()), (DType::Sequence, 1));
    /// let (labels, _) = rows.items()?[0].entries()?;
    /// assert_eq!(labels.data::<i64>()?, [7, 9]);
    /// # Ok::<(), opweave::Error>(())
    /// ```
    pub fn sequence(items: Vec<Self>) -> Result<Self> {
        items.iter().try_for_each(|item| check_item(item, &items[0]))?;
        Ok(Self::holding(DType::Sequence, items.len(), items))
    }

    /// A map, from a vector of `i64` or string keys and a vector of as many values.
    pub fn map(keys: Self, values: Self) -> Result<Self> {
        let is_keyed = matches!(keys.dtype, DType::I64 | DType::String);
        ensure!(is_keyed, "a map's keys are i64 or strings, not {}", keys.dtype);
        ensure!(
            keys.shape.len() == 1 && keys.shape == values.shape && !values.dtype.is_container(),
            "a map takes a vector of keys and one of as many values, not {keys} and {values}"
        );
        keys.raw().and(values.raw())?;
        Ok(Self::holding(DType::Map, keys.len(), vec![keys, values]))
    }

    /// A sequence with a map for each row of `values`. They are made only when they are asked for.
    pub(crate) fn table(keys: Self, values: Self) -> Result<Self> {
        ensure!(
            matches!(keys.dtype, DType::I64 | DType::String)
                && values.shape.get(1..) == Some(&keys.shape[..])
                && keys.shape.len() == 1,
            "maps take a vector of i64 or string keys and a row of as many values each, not {keys} and {values}"
        );
        ensure!(values.dtype != DType::String, "the values of several maps cannot be strings");
        keys.raw().and(values.raw())?;
        let table = Self::holding(DType::Sequence, values.shape[0], vec![keys, values]);
        table.parts(DType::Sequence)?.lock().is_table = true;
        Ok(table)
    }

    /// The keys and the matrix of values, if it is a sequence of maps that is stored so.
    #[doc(hidden)]
    pub fn as_table(&self) -> Option<(Self, Self)> {
        let parts =
            (self.dtype == DType::Sequence).then(|| self.parts(DType::Sequence).ok())??.lock();
        parts.is_table.then(|| (parts.list[0].clone(), parts.list[1].clone()))
    }

    /// The optional value that is not there. One that is there is just that value.
    pub fn none() -> Self {
        Self::holding(DType::None, 0, vec![])
    }

    /// The items, if it is a sequence.
    pub fn items(&self) -> Result<Vec<Self>> {
        let parts = self.parts(DType::Sequence)?.lock();
        (0..self.len()).map(|index| parts.get(index)).collect()
    }

    /// One item, if it is a sequence.
    pub fn item(&self, index: usize) -> Result<Self> {
        self.parts(DType::Sequence).and_then(|_| self.part(index))
    }

    /// The keys and the values as two vectors, if it is a map.
    pub fn entries(&self) -> Result<(Self, Self)> {
        let list = &self.parts(DType::Map)?.lock().list;
        Ok((list[0].clone(), list[1].clone()))
    }

    /// An item of a sequence, or the keys or the values of a map.
    pub(crate) fn part(&self, index: usize) -> Result<Self> {
        let (dtype, len) = match self.dtype {
            DType::Map => (DType::Map, 2),
            _ => (DType::Sequence, self.len()),
        };
        let parts = self.parts(dtype)?.lock();
        ensure!(index < len, "index {index} is out of range for a {dtype} of length {len}");
        parts.get(index)
    }

    /// This sequence and one more item. A list that others hold is copied, so that a constant or a
    /// caller's input never keeps later items alive.
    pub(crate) fn appended(&self, item: Self, pool: &Arc<Pool>) -> Result<Self> {
        if self.as_table().is_some() {
            return Self::sequence(self.items()?)?.appended(item, pool);
        }
        let (mut parts, len) = (self.parts(DType::Sequence)?.lock(), self.len());
        check_item(&item, parts.list[..len].first().unwrap_or(&item))?;
        if Arc::strong_count(&self.storage) > 1 || parts.list.len() > len {
            let copy = Self::holding(DType::Sequence, len, parts.list[..len].to_vec());
            drop(parts);
            return copy.appended(item, pool);
        }
        if len == parts.list.capacity() {
            let more = len.max(4);
            parts.reserved.push(pool.reserve(more * size_of::<Self>())?);
            parts.list.reserve_exact(more);
        }
        parts.list.push(item);
        Ok(Self { shape: [len + 1][..].into(), ..self.clone() })
    }

    /// The same, with a copy of whatever is in memory that another library has lent, or in a block
    /// that is much too large to keep.
    #[inline]
    pub(crate) fn unlent(self, pool: &Arc<Pool>) -> Result<Self> {
        match self.storage.allocation() {
            Some(allocation) if allocation.is_lent || self.storage.is_oversized() => {
                self.copy_in(|bytes| pool.tight_storage(bytes))
            }
            _ if self.dtype.is_container() => self.with_unlent_parts(pool),
            _ => Ok(self),
        }
    }

    fn with_unlent_parts(self, pool: &Arc<Pool>) -> Result<Self> {
        if let Some((keys, values)) = self.as_table() {
            return Self::table(keys.unlent(pool)?, values.unlent(pool)?);
        }
        let parts = self.all_parts().into_iter().map(|part| part.unlent(pool));
        Ok(Self::holding(self.dtype, self.len(), parts.collect::<Result<_>>()?))
    }

    /// What a container holds. Any other tensor holds nothing.
    pub(crate) fn all_parts(&self) -> Vec<Self> {
        self.items()
            .or_else(|_| self.entries().map(|entries| <[_; 2]>::from(entries).into()))
            .unwrap_or_default()
    }

    fn holding(dtype: DType, len: usize, list: Vec<Self>) -> Self {
        let parts = Mutex::new(Parts { list, ..Parts::default() });
        Self::over(Storage::foreign(Allocation::new(NonNull::dangling(), parts)), dtype, &[len])
    }

    fn parts(&self, dtype: DType) -> Result<&Mutex<Parts>> {
        ensure!(self.dtype == dtype, "expected a {dtype}, not {self}");
        let parts = self.storage.allocation().and_then(|it| it.owner.downcast_ref());
        parts.ok_or_else(|| Error::misuse("the container's parts were released"))
    }
}

/// Sequences do not nest, which bounds every recursion over a container.
fn check_item(item: &Tensor, first: &Tensor) -> Result<()> {
    let (dtype, first) = (item.dtype, first.dtype);
    ensure!(dtype == first, "a sequence's items must have one type, not {first} and {dtype}");
    match dtype {
        DType::Map => Ok(()),
        DType::Sequence | DType::None => {
            Err(Error::invalid(format_args!("a sequence holds tensors or maps, not {dtype}")))
        }
        _ => item.raw().map(drop),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::memory::Limit;

    #[test]
    fn appending_shares_a_list_only_with_its_own_past() {
        let pool = Pool::without_cache(Limit::new(1 << 20), Box::new(Allocation::on_heap));
        let item = |number: i64| Tensor::scalar(number);
        let empty = Tensor::sequence(vec![]).unwrap();
        let one = empty.appended(item(1), &pool).unwrap();
        assert!(Arc::ptr_eq(&empty.storage, &one.storage));
        let other = empty.appended(item(2), &pool).unwrap();
        assert!(!Arc::ptr_eq(&empty.storage, &other.storage));
        let items = [empty, one.clone(), other].map(|sequence| sequence.items().unwrap());
        assert_eq!(items, [vec![], vec![item(1)], vec![item(2)]]);
        let error = one.appended(Tensor::scalar(1_f32), &pool).unwrap_err();
        assert_eq!(error.message(), "a sequence's items must have one type, not i64 and f32");
    }

    #[test]
    fn a_table_is_the_sequence_of_its_rows() {
        let pool = Pool::without_cache(Limit::new(1 << 20), Box::new(Allocation::on_heap));
        let keys = Tensor::from(vec![7_i64, 9]);
        let map = |first: f32| Tensor::map(keys.clone(), vec![first, first + 1.0].into()).unwrap();
        let values = Tensor::new(&[2, 2], vec![0_f32, 1.0, 2.0, 3.0]).unwrap();
        let table = Tensor::table(keys.clone(), values.clone()).unwrap();
        assert_eq!(table, Tensor::sequence(vec![map(0.0), map(2.0)]).unwrap());
        assert!(table.item(1).unwrap() == map(2.0) && table.item(2).is_err());
        assert_eq!(
            table.appended(map(4.0), &pool).unwrap().items().unwrap(),
            [0.0, 2.0, 4.0].map(map)
        );
        assert!(Tensor::table(keys, values.reshape(&[1, 4]).unwrap()).is_err());
    }

    #[test]
    fn a_container_is_no_array() {
        let sequence = Tensor::sequence(vec![Tensor::scalar(1_u8)]).unwrap();
        assert!(sequence.bytes().is_err() && sequence.reshape(&[1, 1]).is_err());
        assert!(Tensor::from_bytes(DType::Sequence, &[1], &[0; 8]).is_err());
        assert!(Tensor::sequence(vec![sequence.clone()]).is_err());
        assert_ne!(sequence, Tensor::sequence(vec![Tensor::scalar(2_u8)]).unwrap());
    }
}
