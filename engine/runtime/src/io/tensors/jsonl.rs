//! JSON Lines: objects that hold tensors and sequences as nested arrays, and maps as objects.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::RangeInclusive;
use std::os::fd::AsFd;

use serde::{Serialize, Serializer, ser};

use super::blame;
use super::temporary::TemporaryFile;
use crate::base::{Error, ErrorKind, Result};
use crate::io::kept::{Kept, Meaning};
use crate::io::narrow::SmallFloat;
use crate::io::numbers::{integer_at, integer_range};
use crate::io::output_file::{Named, Sink, axes, shared_rows};
use crate::io::unavailable;
use crate::tensor::{DType, Tensor, bf16, f16};

/// Lines that are written as the batches come.
pub(super) enum Objects {
    File(TemporaryFile),
    Stream(BufWriter<File>),
}

impl Objects {
    pub(super) fn standard_output() -> Result<Self> {
        let file = io::stdout().as_fd().try_clone_to_owned().map_err(unavailable)?;
        Ok(Self::Stream(BufWriter::with_capacity(1 << 16, file.into())))
    }
}

impl Sink for Objects {
    fn append(&mut self, batch: &[Named<'_>]) -> Result<()> {
        self.append_beside(&[], batch)
    }

    fn append_beside(&mut self, kept: &[Kept<'_>], batch: &[Named<'_>]) -> Result<()> {
        match self {
            Self::File(temporary) => write(&mut temporary.file, kept, batch),
            Self::Stream(file) => {
                write(file, kept, batch).and_then(|()| file.flush().map_err(failed))
            }
        }
    }

    fn finish(self: Box<Self>) -> Result<()> {
        if let Self::File(temporary) = *self { temporary.publish() } else { Ok(()) }
    }
}

/// A pipe's reader may have all that it wants.
fn failed(error: io::Error) -> Error {
    let has_left = error.kind() == io::ErrorKind::BrokenPipe;
    if has_left { Error::new(ErrorKind::Cancelled, error) } else { unavailable(error) }
}

fn write(file: &mut impl Write, kept: &[Kept<'_>], tensors: &[Named<'_>]) -> Result<()> {
    let elements = tensors.iter().map(|(name, tensor)| Elements::of(tensor).map_err(blame(name)));
    let (elements, rows) = (elements.collect::<Result<Vec<_>>>()?, shared_rows(tensors));
    let mut line = vec![];
    for index in 0..rows.unwrap_or(1) {
        line.clear();
        line.push(b'{');
        for Kept { column, values } in kept {
            put(&mut line, &column.name, values[index], column.meaning)?;
        }
        for ((name, tensor), elements) in tensors.iter().zip(&elements) {
            let shape = &axes(tensor)[usize::from(rows.is_some())..];
            put_member(&mut line, name, &Block { elements, shape, index })?;
        }
        line.extend(b"}\n");
        file.write_all(&line).map_err(failed)?;
    }
    Ok(())
}

/// Adds a member to an object that has been opened.
pub(in crate::io) fn put_member(
    object: &mut Vec<u8>,
    name: &str,
    value: &impl Serialize,
) -> Result<()> {
    put_key(object, name);
    serde_json::to_writer(object, value).map_err(unavailable)
}

pub(in crate::io) fn put_key(object: &mut Vec<u8>, name: &str) {
    object.extend((object.last() != Some(&b'{')).then_some(b','));
    _ = serde_json::to_writer(&mut *object, name);
    object.push(b':');
}

/// The same for a whole tensor.
pub(in crate::io) fn put(
    object: &mut Vec<u8>,
    name: &str,
    value: &Tensor,
    meaning: Meaning,
) -> Result<()> {
    if meaning == Meaning::Json && value.dtype() == DType::String {
        put_key(object, name);
        object.extend(value.strings()?.flatten());
        return Ok(());
    }
    let value = meaning.spell(value).map_err(blame(name))?;
    let elements = &Elements::of(&value).map_err(blame(name))?;
    put_member(object, name, &Block { elements, shape: axes(&value), index: 0 })
}

/// A tensor's elements, each of which can be had in a type that serde knows.
enum Elements<'a> {
    Bool(&'a [bool]),
    /// The bytes, those of one element, and the type's range.
    Integer(&'a [u8], usize, RangeInclusive<i128>),
    Half(&'a [f16]),
    Brain(&'a [bf16]),
    Single(&'a [f32]),
    Double(&'a [f64]),
    /// All the strings, and their offsets.
    Text(&'a str, &'a [usize]),
    Small(&'a [u8], SmallFloat),
    Items(Vec<Tensor>),
    /// The keys and the values of a single map.
    Map(Vec<Tensor>),
    None,
}

impl<'a> Elements<'a> {
    fn of(tensor: &'a Tensor) -> Result<Self> {
        if let Some(float) = SmallFloat::of(tensor.dtype()) {
            return Ok(Self::Small(tensor.bytes()?, float));
        }
        let parts = || {
            let parts = tensor.all_parts();
            parts.iter().try_for_each(|part| Elements::of(part).map(drop)).map(|()| parts)
        };
        Ok(match tensor.dtype() {
            DType::None => Self::None,
            DType::Map => Self::Map(parts()?),
            DType::Sequence => Self::Items(parts()?),
            DType::Bool => Self::Bool(tensor.data()?),
            DType::F16 => Self::Half(tensor.data()?),
            DType::BF16 => Self::Brain(tensor.data()?),
            DType::F32 => Self::Single(tensor.data()?),
            DType::F64 => Self::Double(tensor.data()?),
            DType::String => {
                let offsets = tensor.string_offsets()?;
                let text = str::from_utf8(&tensor.raw()?[size_of_val(offsets)..]).ok();
                let text = text.filter(|text| offsets.iter().all(|&at| text.is_char_boundary(at)));
                let binary = || Error::unsupported("JSON holds only UTF-8 strings; write .npz");
                Self::Text(text.ok_or_else(binary)?, offsets)
            }
            dtype => {
                let unknown = || Error::unsupported(format_args!("JSON cannot hold {dtype}"));
                Self::Integer(
                    tensor.bytes()?,
                    dtype.size(),
                    integer_range(dtype).ok_or_else(unknown)?,
                )
            }
        })
    }
}

/// One of the consecutive blocks of `shape` that the elements make up.
struct Block<'a> {
    elements: &'a Elements<'a>,
    shape: &'a [usize],
    index: usize,
}

impl Serialize for Block<'_> {
    fn serialize<S: Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
        let Self { elements, shape, index } = *self;
        let open = |part| Elements::of(part).map_err(ser::Error::custom);
        match (shape, elements) {
            ([size, shape @ ..], _) => json.collect_seq((0..*size).map(|at| Self {
                elements,
                shape,
                index: index * size + at,
            })),
            ([], Elements::Bool(values)) => values[index].serialize(json),
            ([], Elements::Integer(bytes, size, range)) => {
                integer_at(&bytes[index * size..][..*size], range).serialize(json)
            }
            ([], Elements::Half(values)) => float(values[index].to_f32(), json),
            ([], Elements::Brain(values)) => float(values[index].to_f32(), json),
            ([], Elements::Single(values)) => float(values[index], json),
            ([], Elements::Double(values)) => float(values[index], json),
            ([], Elements::Small(bytes, small)) => float(small.value(bytes[index]), json),
            ([], Elements::Items(items)) => {
                let item = &items[index];
                Block { elements: &open(item)?, shape: axes(item), index: 0 }.serialize(json)
            }
            ([], Elements::Map(parts)) => {
                let (keys, values) = (&open(&parts[0])?, &open(&parts[1])?);
                let at = |elements, index| Block { elements, shape, index };
                json.collect_map(
                    (0..parts[0].len()).map(|index| (at(keys, index), at(values, index))),
                )
            }
            ([], Elements::None) => json.serialize_none(),
            ([], Elements::Text(text, offsets)) => {
                text[offsets[index]..offsets[index + 1]].serialize(json)
            }
        }
    }
}

/// JSON has no numbers that are not finite, so those are strings, as in protobuf's JSON.
fn float<S: Serializer>(x: impl Serialize + Into<f64> + Copy, json: S) -> Result<S::Ok, S::Error> {
    match x.into() {
        f64::INFINITY => json.serialize_str("Infinity"),
        f64::NEG_INFINITY => json.serialize_str("-Infinity"),
        wide if wide.is_nan() => json.serialize_str("NaN"),
        _ => x.serialize(json),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn json(tensors: &[Named<'_>]) -> String {
        let mut bytes = Vec::new();
        write(&mut bytes, &[], tensors).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    #[test]
    fn a_shared_first_axis_gives_a_line_for_each_position() {
        let text = Tensor::from_strings(&[2], &["é\"", "\n"]).unwrap();
        let score = Tensor::new(&[2, 2], vec![0.1, f32::NAN, f32::INFINITY, -2.0]).unwrap();
        let expected =
            [r#"{"text":"é\"","score":[0.1,"NaN"]}"#, r#"{"text":"\n","score":["Infinity",-2.0]}"#];
        assert!(json(&[("text", &text), ("score", &score)]).lines().eq(expected));
        assert_eq!(json(&[("none", &Vec::<u8>::new().into())]), "");
    }

    #[test]
    fn other_tensors_make_one_object() {
        let ids = Tensor::new(&[2, 1], vec![u64::MAX, 0]).unwrap();
        let line = json(&[("ids", &ids), ("ok", &Tensor::scalar(true))]);
        assert_eq!(line, "{\"ids\":[[18446744073709551615],[0]],\"ok\":true}\n");
        assert_eq!(json(&[("a", &vec![-1_i8].into()), ("b", &ids)]).lines().count(), 1);
    }
}
