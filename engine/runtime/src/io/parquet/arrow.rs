//! The Arrow schema in a footer. Parquet has no lists of fixed size, so readers learn of them from this.
//!
//! It is a FlatBuffers message. The numbers are those of `Schema.fbs` and `Message.fbs` in Arrow's format.

use base64::prelude::{BASE64_STANDARD, Engine};
use flatbuffers::{FlatBufferBuilder, TableFinishedWIPOffset, WIPOffset};

use super::types::integer;
use crate::io::kept::Meaning;
use crate::tensor::DType;

pub(super) const KEY: &str = "ARROW:schema";

pub(super) struct Field {
    pub(super) name: String,
    pub(super) is_nullable: bool,
    pub(super) kind: Kind,
}

pub(super) enum Kind {
    Element(DType, Meaning),
    List(Option<usize>, Box<Field>),
    /// Of a struct with the key and the value.
    Map(Box<Field>),
    Struct(Vec<Field>),
}

type Table = WIPOffset<TableFinishedWIPOffset>;

enum Slot {
    Byte(u8),
    Short(i16),
    Int(i32),
    Offset(u32),
    Absent,
}

fn table(builder: &mut FlatBufferBuilder<'_>, slots: &[Slot]) -> Table {
    let start = builder.start_table();
    for (slot, place) in slots.iter().zip((4..).step_by(2)) {
        match *slot {
            Slot::Byte(value) => builder.push_slot_always(place, value),
            Slot::Short(value) => builder.push_slot_always(place, value),
            Slot::Int(value) => builder.push_slot_always(place, value),
            Slot::Offset(value) => builder.push_slot_always(place, Table::new(value)),
            Slot::Absent => {}
        }
    }
    builder.end_table(start)
}

/// The number of a type, and its parameters.
fn element(builder: &mut FlatBufferBuilder<'_>, dtype: DType, meaning: Meaning) -> (u8, Vec<Slot>) {
    use Slot::*;
    let unit = |digits: u32| Short(digits as i16 / 3);
    match (meaning, dtype) {
        (Meaning::Binary, _) => (4, vec![]),
        (Meaning::Decimal { precision, scale }, _) => (7, vec![Int(precision), Int(scale)]),
        (Meaning::Date, _) => (8, vec![Short(0)]),
        (Meaning::Time { digits, .. }, _) => (9, vec![unit(digits), Int(8 * dtype.size() as i32)]),
        (Meaning::Timestamp { digits, is_utc: false }, _) => (10, vec![unit(digits)]),
        (Meaning::Timestamp { digits, .. }, _) => {
            (10, vec![unit(digits), Offset(builder.create_string("UTC").value())])
        }
        (Meaning::Uuid, _) => (15, vec![Int(16)]),
        (_, DType::String) => (5, vec![]),
        (_, DType::Bool) => (6, vec![]),
        _ => match integer(dtype) {
            Some((bits, is_signed)) => (2, vec![Int(bits.into()), Byte(is_signed.into())]),
            None => (3, vec![Short(dtype.size().ilog2() as i16 - 1)]),
        },
    }
}

fn fields(builder: &mut FlatBufferBuilder<'_>, all: &[Field]) -> Slot {
    use Slot::*;
    let one = |Field { name, is_nullable, kind }: &Field| {
        let only = std::slice::from_ref::<Field>;
        let ((number, parameters), children) = match kind {
            Kind::Element(dtype, meaning) => (element(builder, *dtype, *meaning), &[][..]),
            // Readers ignore the number. With it, a schema has one length whichever lists are fixed.
            Kind::List(None, item) => ((12, vec![Int(0)]), only(item)),
            Kind::List(Some(size), item) => ((16, vec![Int(*size as i32)]), only(item)),
            Kind::Struct(members) => ((13, vec![]), &members[..]),
            Kind::Map(entries) => ((17, vec![]), only(entries)),
        };
        let (name, kind) =
            (builder.create_string(name).value(), table(builder, &parameters).value());
        let children = fields(builder, children);
        table(
            builder,
            &[
                Offset(name),
                Byte((*is_nullable).into()),
                Byte(number),
                Offset(kind),
                Absent,
                children,
            ],
        )
    };
    let tables: Vec<_> = all.iter().map(one).collect();
    Offset(builder.create_vector(&tables).value())
}

pub(super) fn schema(all: &[Field]) -> String {
    use Slot::*;
    let builder = &mut FlatBufferBuilder::new();
    let all = fields(builder, all);
    let schema = table(builder, &[Absent, all]).value();
    // Version 5 of the metadata, with a schema as its header.
    let message = table(builder, &[Short(4), Byte(1), Offset(schema)]);
    builder.finish(message, None);
    let mut bytes = builder.finished_data().to_vec();
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    BASE64_STANDARD.encode([&[0xff; 4], &(bytes.len() as u32).to_le_bytes(), &bytes[..]].concat())
}
