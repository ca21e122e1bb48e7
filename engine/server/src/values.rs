//! Tensors as the protocol has them: its types, its raw layout, and elements that come one by one.

use std::borrow::Cow;
use std::io::Write;

use opweave::{DType, Tensor, bf16, f16};

use crate::refusal::{Refusal, Result, ensure};

/// In the order of their numbers in a model's configuration, from 1.
pub(crate) const TYPES: [(DType, &str); 14] = [
    (DType::Bool, "BOOL"),
    (DType::U8, "UINT8"),
    (DType::U16, "UINT16"),
    (DType::U32, "UINT32"),
    (DType::U64, "UINT64"),
    (DType::I8, "INT8"),
    (DType::I16, "INT16"),
    (DType::I32, "INT32"),
    (DType::I64, "INT64"),
    (DType::F16, "FP16"),
    (DType::F32, "FP32"),
    (DType::F64, "FP64"),
    (DType::String, "BYTES"),
    (DType::BF16, "BF16"),
];
pub(crate) const MOST_AXES: usize = 32;
/// What a string takes beside its text while a tensor is made.
const STRING_BYTES: usize = 32;

pub(crate) fn name_of(dtype: DType) -> Option<&'static str> {
    TYPES.iter().find(|it| it.0 == dtype).map(|it| it.1)
}

/// What a request says of a tensor.
pub(crate) struct Header {
    dtype: DType,
    shape: Vec<usize>,
    len: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Element<'a> {
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(&'a [u8]),
}

impl Header {
    /// `encoded` is the size of its elements in the request, and `most` that which they may grow to.
    pub(crate) fn new(datatype: &str, shape: &[i64], [encoded, most]: [usize; 2]) -> Result<Self> {
        let Some(&(dtype, _)) = TYPES.iter().find(|it| it.1 == datatype) else {
            let known = TYPES.map(|it| it.1).join(", ");
            return Err(Refusal::invalid(format_args!(
                "the datatype must be one of {known}, not {datatype:?}"
            )));
        };
        let sizes: Result<Vec<usize>, _> = shape.iter().map(|&size| size.try_into()).collect();
        let sizes = sizes.map_err(|_| {
            Refusal::invalid(format_args!("the shape {shape:?} has a negative size"))
        })?;
        // An empty tensor counts as if it were full, since an operator can fill its other axes.
        let full = sizes.iter().fold(1_usize, |all, &size| all.saturating_mul(size.max(1)));
        let len = if sizes.contains(&0) { 0 } else { full };
        ensure!(
            len <= encoded,
            "the shape {shape:?} takes more elements than {encoded} bytes can hold"
        );
        if full.saturating_mul(if dtype == DType::String { STRING_BYTES } else { dtype.size() })
            > most
        {
            return Err(Refusal::too_large(format_args!("{datatype} {shape:?}"), most));
        }
        Ok(Self { dtype, shape: sizes, len })
    }

    /// From little-endian elements, or from strings that each follow their length.
    pub(crate) fn read_raw(&self, mut raw: &[u8]) -> Result<Tensor> {
        let Self { dtype, shape, len, .. } = self;
        if *dtype != DType::String {
            let (bytes, given) = (len * dtype.size(), raw.len());
            ensure!(bytes == given, "the shape {shape:?} takes {bytes} bytes, not {given}");
            return Ok(Tensor::from_bytes(*dtype, shape, raw)?);
        }
        let mut next = || {
            let (size, rest) = raw.split_first_chunk()?;
            let string;
            (string, raw) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
            Some(string)
        };
        let strings: Vec<_> = (0..*len).map_while(|_| next()).collect();
        ensure!(
            strings.len() == *len && raw.is_empty(),
            "the shape {shape:?} takes exactly {len} strings, each after its length in 4 bytes"
        );
        Ok(Tensor::from_strings(shape, &strings)?)
    }

    /// From the elements that `feed` gives to its argument.
    pub(crate) fn read_elements(
        &self,
        feed: impl FnOnce(&mut dyn FnMut(Element<'_>) -> Result<()>) -> Result<()>,
    ) -> Result<Tensor> {
        let (Self { dtype, shape, len, .. }, mut raw, mut count) = (self, vec![], 0);
        feed(&mut |element| {
            ensure!(count < *len, "the shape {shape:?} takes {len} elements, but there are more");
            count += 1;
            append(*dtype, element, &mut raw).ok_or_else(|| {
                let shown = match element {
                    Element::Bool(it) => it.to_string(),
                    Element::Integer(it) => it.to_string(),
                    Element::Float(it) => format!("{it:?}"),
                    Element::Text(_) => "a string".into(),
                };
                let (at, name) = (count - 1, name_of(*dtype).unwrap_or_default());
                Refusal::invalid(format_args!("element {at} is {shown}, which {name} cannot hold"))
            })
        })?;
        ensure!(count == *len, "the shape {shape:?} takes {len} elements, not {count}");
        self.read_raw(&raw)
    }
}

/// `None` if the type cannot hold it.
fn append(dtype: DType, element: Element<'_>, raw: &mut Vec<u8>) -> Option<()> {
    let float = || match element {
        Element::Float(it) => Some(it),
        Element::Integer(it) => Some(it as f64),
        Element::Text(b"NaN") => Some(f64::NAN),
        Element::Text(b"Infinity") => Some(f64::INFINITY),
        Element::Text(b"-Infinity") => Some(f64::NEG_INFINITY),
        _ => None,
    };
    let integer = || match element {
        Element::Integer(it) => Some(it),
        // A larger one may have been rounded.
        Element::Float(it) => {
            (it.fract() == 0.0 && it.abs() < 2_f64.powi(53)).then_some(it as i128)
        }
        _ => None,
    };
    macro_rules! whole {
        ($type:ty) => {
            raw.extend(<$type>::try_from(integer()?).ok()?.to_le_bytes())
        };
    }
    macro_rules! rounded {
        ($round:expr) => {{
            let (wide, narrow) = float().map(|wide| (wide, $round(wide)))?;
            raw.extend((narrow.is_finite() == wide.is_finite()).then(|| narrow.to_le_bytes())?)
        }};
    }
    match (dtype, element) {
        (DType::String, Element::Text(text)) => append_string(text, raw),
        (DType::Bool, Element::Bool(it)) => raw.push(it.into()),
        (DType::Bool, Element::Integer(it @ (0 | 1))) => raw.push(it as u8),
        (DType::U8, _) => whole!(u8),
        (DType::U16, _) => whole!(u16),
        (DType::U32, _) => whole!(u32),
        (DType::U64, _) => whole!(u64),
        (DType::I8, _) => whole!(i8),
        (DType::I16, _) => whole!(i16),
        (DType::I32, _) => whole!(i32),
        (DType::I64, _) => whole!(i64),
        (DType::F16, _) => rounded!(f16::from_f64),
        (DType::BF16, _) => rounded!(bf16::from_f64),
        (DType::F32, _) => rounded!(|wide| wide as f32),
        (DType::F64, _) => raw.extend(float()?.to_le_bytes()),
        _ => return None,
    }
    Some(())
}

fn append_string(text: &[u8], raw: &mut Vec<u8>) {
    raw.extend((text.len() as u32).to_le_bytes());
    raw.extend_from_slice(text);
}

/// The elements in the raw layout.
pub(crate) fn raw(tensor: &Tensor) -> Result<Cow<'_, [u8]>> {
    if tensor.dtype() != DType::String {
        return Ok(tensor.bytes()?.into());
    }
    let mut raw = vec![];
    tensor.strings()?.for_each(|text| append_string(text, &mut raw));
    Ok(raw.into())
}

/// About the bytes that it takes.
pub(crate) fn size(tensor: &Tensor) -> usize {
    match tensor.dtype() {
        DType::String => tensor.strings().into_iter().flatten().map(|text| 8 + text.len()).sum(),
        dtype if dtype.is_container() => tensor.len() << 10,
        dtype => tensor.len() * dtype.size(),
    }
}

/// The type in which an output is [carried].
pub(crate) fn carried_type(dtype: DType) -> DType {
    let widened = || Tensor::from_bytes(dtype, &[0], &[]).and_then(|it| it.widened());
    match name_of(dtype) {
        Some(_) => dtype,
        None => widened().map_or(DType::String, |it| it.dtype()),
    }
}

/// An output in a type that the protocol has. A map, and each item of a sequence, becomes JSON text.
pub(crate) fn carried(tensor: &Tensor) -> Result<Tensor> {
    let parts = match tensor.dtype() {
        DType::Sequence => tensor.items()?,
        DType::Map => vec![tensor.clone()],
        DType::None => vec![],
        _ => return Ok(tensor.widened()?),
    };
    let text = |part: &Tensor| {
        let mut text = vec![];
        match part.entries() {
            Ok((keys, values)) => {
                let (keys, values) = (json_elements(&keys)?, json_elements(&values)?);
                let quote = |key: &str| if key.starts_with('"') { "" } else { "\"" };
                let entry =
                    |(key, value): (&String, &String)| format!("{0}{key}{0}:{value}", quote(key));
                let entries: Vec<_> = keys.iter().zip(&values).map(entry).collect();
                _ = write!(text, "{{{}}}", entries.join(","));
            }
            Err(_) => write_json(&carried(part)?, &mut text)?,
        }
        Ok(text)
    };
    Ok(Tensor::from_strings(&[parts.len()], &parts.iter().map(text).collect::<Result<Vec<_>>>()?)?)
}

fn json_elements(tensor: &Tensor) -> Result<Vec<String>> {
    let mut all = vec![];
    write_elements(&tensor.widened()?, &mut vec![], |text| {
        all.push(String::from_utf8_lossy(&std::mem::take(text)).into());
    })?;
    Ok(all)
}

/// Writes the elements as one flat list.
pub(crate) fn write_json(tensor: &Tensor, out: &mut Vec<u8>) -> Result<()> {
    out.push(b'[');
    write_elements(tensor, out, |out| out.push(b','))?;
    out.pop_if(|last| *last == b',');
    out.push(b']');
    Ok(())
}

/// Writes each element as JSON, and then calls `after`.
fn write_elements(
    tensor: &Tensor,
    out: &mut Vec<u8>,
    mut after: impl FnMut(&mut Vec<u8>),
) -> Result<()> {
    macro_rules! each {
        ($type:ty) => {
            for element in tensor.data::<$type>()? {
                _ = serde_json::to_writer(&mut *out, element);
                after(out);
            }
        };
        ($type:ty as $wide:ty) => {
            for element in tensor.data::<$type>()?.iter().map(|&it| <$wide>::from(it)) {
                _ = match element {
                    _ if element.is_finite() => serde_json::to_writer(&mut *out, &element),
                    _ if element.is_nan() => serde_json::to_writer(&mut *out, "NaN"),
                    ..0.0 => serde_json::to_writer(&mut *out, "-Infinity"),
                    _ => serde_json::to_writer(&mut *out, "Infinity"),
                };
                after(out);
            }
        };
    }
    match tensor.dtype() {
        DType::Bool => each!(bool),
        DType::U8 => each!(u8),
        DType::U16 => each!(u16),
        DType::U32 => each!(u32),
        DType::U64 => each!(u64),
        DType::I8 => each!(i8),
        DType::I16 => each!(i16),
        DType::I32 => each!(i32),
        DType::I64 => each!(i64),
        DType::F16 => each!(f16 as f32),
        DType::BF16 => each!(bf16 as f32),
        DType::F32 => each!(f32 as f32),
        DType::F64 => each!(f64 as f64),
        _ => {
            for text in tensor.strings()? {
                let why =
                    "its bytes are not UTF-8, which JSON needs; ask for it with `binary_data`";
                _ = serde_json::to_writer(
                    &mut *out,
                    str::from_utf8(text).map_err(|_| Refusal::invalid(why))?,
                );
                after(out);
            }
        }
    }
    Ok(())
}
