//! Tensors and attributes in messages. Their elements lie beside the message, in a lane or a buffer.

use std::sync::Arc;

use opweave_abi as abi;
use opweave_plugin::__private::{dtype_from_abi, dtype_to_abi};
use serde::{Deserialize, Serialize};

use super::wire::garbled;
use crate::base::Result;
use crate::graph::Attr;
use crate::operator::host::{Known, Outputs};
use crate::tensor::memory::{Pool, Storage};
use crate::tensor::{DType, Tensor, check_rank, count};

/// Where some bytes lie.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Span {
    pub(super) offset: usize,
    pub(super) len: usize,
}

pub(super) trait Sink {
    fn put(&mut self, bytes: &[u8]) -> Result<Span>;
}

pub(super) trait Source {
    /// Fills `to` from this offset on.
    fn read(&mut self, offset: usize, to: &mut [u8]) -> Result<()>;
}

impl Sink for Vec<u8> {
    fn put(&mut self, bytes: &[u8]) -> Result<Span> {
        let span = Span { offset: self.len(), len: bytes.len() };
        self.extend_from_slice(bytes);
        Ok(span)
    }
}

impl Source for Vec<u8> {
    fn read(&mut self, offset: usize, to: &mut [u8]) -> Result<()> {
        let bytes = self.get(offset..).and_then(|rest| rest.get(..to.len()));
        bytes.map(|bytes| to.copy_from_slice(bytes)).ok_or_else(garbled)
    }
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Type(u8, u8);

impl Type {
    pub(super) fn new(dtype: DType) -> Self {
        Self(dtype_to_abi(dtype).code, dtype_to_abi(dtype).bits)
    }

    pub(super) fn to_abi(self) -> abi::DataType {
        abi::DataType { code: self.0, bits: self.1, lanes: 1 }
    }

    pub(super) fn get(self) -> Result<DType> {
        dtype_from_abi(self.to_abi()).ok_or_else(garbled)
    }
}

#[derive(Deserialize, Serialize)]
pub(super) struct Array {
    pub(super) dtype: Type,
    pub(super) shape: Vec<usize>,
    pub(super) elements: Span,
}

impl Array {
    fn pack(tensor: &Tensor, sink: &mut dyn Sink) -> Result<Self> {
        let (dtype, shape) = (Type::new(tensor.dtype()), tensor.shape().into());
        Ok(Self { dtype, shape, elements: sink.put(tensor.raw()?)? })
    }

    fn unpack(&self, source: &mut dyn Source, pool: &Arc<Pool>) -> Result<Tensor> {
        let (Span { offset, len }, memory) = (self.elements, |bytes| pool.storage(bytes));
        Tensor::read_raw_in(self.dtype.get()?, &self.shape, len, memory, |to| {
            source.read(offset, to)
        })
    }
}

/// What a sequence may hold.
#[derive(Deserialize, Serialize)]
pub(super) enum Item {
    Array(Array),
    Map(Array, Array),
}

impl Item {
    fn pack(tensor: &Tensor, sink: &mut dyn Sink) -> Result<Self> {
        if tensor.dtype() != DType::Map {
            return Array::pack(tensor, sink).map(Self::Array);
        }
        let (keys, values) = tensor.entries()?;
        Ok(Self::Map(Array::pack(&keys, sink)?, Array::pack(&values, sink)?))
    }

    fn unpack(&self, source: &mut dyn Source, pool: &Arc<Pool>) -> Result<Tensor> {
        match self {
            Self::Array(array) => array.unpack(source, pool),
            Self::Map(keys, values) => {
                Tensor::map(keys.unpack(source, pool)?, values.unpack(source, pool)?)
            }
        }
    }
}

#[derive(Deserialize, Serialize)]
pub(super) enum Value {
    Item(Item),
    Sequence(Vec<Item>),
    None,
    /// Only a type and a shape.
    Outline(Type, Vec<usize>),
}

impl Value {
    pub(super) fn pack(tensor: &Tensor, sink: &mut dyn Sink) -> Result<Self> {
        Ok(match tensor.dtype() {
            DType::None => Self::None,
            DType::Sequence => {
                let items = tensor.items()?;
                Self::Sequence(items.iter().map(|it| Item::pack(it, sink)).collect::<Result<_>>()?)
            }
            _ => Self::Item(Item::pack(tensor, sink)?),
        })
    }

    pub(super) fn outline(tensor: &Tensor) -> Self {
        Self::Outline(Type::new(tensor.dtype()), tensor.shape().into())
    }

    /// Copies it into the pool's memory. An outline is refused.
    pub(super) fn unpack(&self, source: &mut dyn Source, pool: &Arc<Pool>) -> Result<Tensor> {
        match self {
            Self::Item(item) => item.unpack(source, pool),
            Self::Sequence(items) => {
                let items = items.iter().map(|item| item.unpack(source, pool));
                Tensor::sequence(items.collect::<Result<_>>()?)
            }
            Self::None => Ok(Tensor::none()),
            Self::Outline(..) => Err(garbled()),
        }
    }

    /// The same, and an outline becomes a tensor whose elements were released.
    pub(super) fn unpack_input(&self, source: &mut dyn Source, pool: &Arc<Pool>) -> Result<Tensor> {
        let Self::Outline(dtype, shape) = self else { return self.unpack(source, pool) };
        count(shape)?;
        Ok(Tensor::over(Storage::released(), dtype.get()?, shape))
    }
}

pub(super) fn pack_all(tensors: &[Tensor], sink: &mut dyn Sink) -> Result<Vec<Value>> {
    tensors.iter().map(|tensor| Value::pack(tensor, sink)).collect()
}

pub(super) fn unpack_all(
    values: &[Value],
    source: &mut dyn Source,
    pool: &Arc<Pool>,
) -> Result<Outputs> {
    values.iter().map(|value| value.unpack(source, pool)).collect()
}

/// Converts each element that is there.
pub(super) fn map_present<T, U, All: FromIterator<Option<U>>>(
    all: &[Option<T>],
    mut convert: impl FnMut(&T) -> Result<U>,
) -> Result<All> {
    all.iter().map(|one| one.as_ref().map(&mut convert).transpose()).collect()
}

#[derive(Deserialize, Serialize)]
pub(super) struct PackedKnown {
    dtype: Option<Type>,
    shape: Option<Vec<i64>>,
    constant: Option<Value>,
}

impl PackedKnown {
    pub(super) fn pack(known: &Known, sink: &mut dyn Sink) -> Result<Self> {
        Ok(Self {
            dtype: known.dtype.map(Type::new),
            shape: known.shape.as_deref().map(Vec::from),
            constant: known.constant.as_ref().map(|it| Value::pack(it, sink)).transpose()?,
        })
    }

    /// Leaves out the constant.
    pub(super) fn outline(&self) -> Result<Known> {
        check_rank(self.shape.as_ref().map_or(0, Vec::len))?;
        let (dtype, shape) = (self.dtype.map(Type::get).transpose()?, self.shape.as_deref());
        Ok(Known { dtype, shape: shape.map(Into::into), constant: None })
    }

    pub(super) fn unpack(&self, source: &mut dyn Source, pool: &Arc<Pool>) -> Result<Known> {
        let constant = self.constant.as_ref().map(|it| it.unpack(source, pool)).transpose()?;
        Ok(Known { constant, ..self.outline()? })
    }
}

#[derive(Deserialize, Serialize)]
pub(super) enum PackedAttr {
    One(Element),
    List(Vec<Element>),
}

#[derive(Deserialize, Serialize)]
pub(super) enum Element {
    Bool(bool),
    Int(i64),
    Float(f64),
    /// As a tensor of bytes, since it may be a whole file.
    String(Array),
    Tensor(Value),
    Numbers(Array),
}

impl PackedAttr {
    pub(super) fn pack(attr: &Attr, sink: &mut dyn Sink) -> Result<Self> {
        let mut element = |attr: &Attr| {
            Ok(match attr {
                Attr::Bool(bool) => Element::Bool(*bool),
                Attr::Int(int) => Element::Int(*int),
                Attr::Float(float) => Element::Float(*float),
                Attr::String(bytes) => {
                    let (dtype, shape) = (Type::new(DType::U8), vec![bytes.len()]);
                    Element::String(Array { dtype, shape, elements: sink.put(bytes)? })
                }
                Attr::Tensor(tensor) => Element::Tensor(Value::pack(tensor, sink)?),
                Attr::Numbers(numbers) => Element::Numbers(Array::pack(numbers, sink)?),
                Attr::List(_) => return Err(garbled()),
            })
        };
        match attr {
            Attr::List(all) => all.iter().map(element).collect::<Result<_>>().map(Self::List),
            one => element(one).map(Self::One),
        }
    }

    pub(super) fn unpack(&self, source: &mut dyn Source, pool: &Arc<Pool>) -> Result<Attr> {
        let mut element = |element: &Element| {
            Ok(match element {
                Element::Bool(bool) => Attr::Bool(*bool),
                Element::Int(int) => Attr::Int(*int),
                Element::Float(float) => Attr::Float(*float),
                Element::String(bytes) => bytes.unpack(source, pool)?.bytes()?.into(),
                Element::Tensor(tensor) => Attr::Tensor(tensor.unpack(source, pool)?),
                Element::Numbers(numbers) => Attr::Numbers(numbers.unpack(source, pool)?),
            })
        };
        match self {
            Self::List(all) => all.iter().map(element).collect::<Result<_>>().map(Attr::List),
            Self::One(one) => element(one),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Reaper;
    use crate::operator::host::derive_seed;
    use crate::operator::isolation::wire::{decode, encode};
    use crate::tensor::memory::Limit;

    fn samples() -> Vec<Tensor> {
        let words = Tensor::from_strings(&[3], &["warp", "", "weft"]).unwrap();
        let map = Tensor::map(words.clone(), vec![true, false, true].into()).unwrap();
        let empty = Tensor::new::<f32>(&[2, 0], vec![]).unwrap();
        let sequences = [vec![], vec![map.clone(); 2], vec![empty.clone(), Tensor::scalar(2_f32)]];
        let sequences = sequences.map(|items| Tensor::sequence(items).unwrap());
        [words, map, empty, Tensor::none(), vec![1_i64, -2].into()]
            .into_iter()
            .chain(sequences)
            .collect()
    }

    /// Reads all that a tensor claims to hold.
    fn assert_is_sound(tensor: &Tensor) {
        match tensor.dtype() {
            DType::String => assert_eq!(tensor.strings().unwrap().count(), tensor.len()),
            DType::Bool => assert!(tensor.bytes().unwrap().iter().all(|&byte| byte <= 1)),
            dtype if dtype.is_container() => tensor.all_parts().iter().for_each(assert_is_sound),
            dtype => assert_eq!(tensor.bytes().unwrap().len(), tensor.len() * dtype.size()),
        }
    }

    #[test]
    fn values_come_back_equal_and_damaged_ones_are_refused_or_sound() {
        let (pool, mut elements) = (Pool::on_host(Limit::new(1 << 20), Reaper::default()), vec![]);
        let message = encode(&pack_all(&samples(), &mut elements).unwrap()).unwrap();
        let unpack = |[message, elements]: &mut [Vec<u8>; 2]| {
            unpack_all(&decode::<Vec<Value>>(message)?, elements, &pool)
        };
        assert_eq!(unpack(&mut [message.clone(), elements.clone()]).unwrap()[..], samples());

        let mut refused = 0;
        for seed in 0..20_000 {
            let mut damaged = [message.clone(), elements.clone()];
            for change in 0..=seed % 3 {
                let [part, place, byte, shift] =
                    [0, 1, 2, 3].map(|at| derive_seed(seed, 4 * change + at) as usize);
                let len = damaged[part % 2].len();
                damaged[part % 2][place % len] = byte as u8 >> (shift % 8);
            }
            match unpack(&mut damaged) {
                Ok(tensors) => tensors.iter().for_each(assert_is_sound),
                Err(_) => refused += 1,
            }
        }
        assert!((5_000..19_000).contains(&refused), "{refused}");
    }
}
