//! Parquet's types, and ours.

use chrono::DateTime;
use parquet::basic::{ConvertedType, LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::errors::ParquetError;
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor, Type};

use crate::base::{Error, Result};
use crate::io::kept::{Column, Meaning};
use crate::tensor::{DType, check_rank};

const INTEGERS: [(DType, ConvertedType, i8, bool); 8] = [
    (DType::I8, ConvertedType::INT_8, 8, true),
    (DType::I16, ConvertedType::INT_16, 16, true),
    (DType::I32, ConvertedType::INT_32, 32, true),
    (DType::I64, ConvertedType::INT_64, 64, true),
    (DType::U8, ConvertedType::UINT_8, 8, false),
    (DType::U16, ConvertedType::UINT_16, 16, false),
    (DType::U32, ConvertedType::UINT_32, 32, false),
    (DType::U64, ConvertedType::UINT_64, 64, false),
];

/// A column of single values, which may be inside structs and lists.
#[derive(Clone)]
pub(in crate::io) struct Leaf {
    /// With those of the structs around it, and dots between.
    pub(in crate::io) name: String,
    pub(super) index: usize,
    pub(super) descriptor: ColumnDescPtr,
    /// The definition level of an entry in each of the lists around it.
    pub(super) lists: Vec<i16>,
    types: Option<(DType, Meaning)>,
}

impl Leaf {
    pub(super) fn all(schema: &SchemaDescriptor) -> Vec<Self> {
        let mut leaves = vec![];
        // For each field: the names, the definition level and the lists so far, and whether it is named.
        let fields = schema.root_schema().get_fields().iter().rev();
        let mut open: Vec<_> = fields.map(|it| (&**it, vec![], 0_i16, vec![], true)).collect();
        while let Some((field, mut names, mut level, mut lists, is_named)) = open.pop() {
            let info = field.get_basic_info();
            let repetition =
                if info.has_repetition() { info.repetition() } else { Repetition::REQUIRED };
            names.extend(is_named.then(|| field.name()));
            level = level.saturating_add((repetition != Repetition::REQUIRED).into());
            lists.extend((repetition == Repetition::REPEATED).then_some(level));
            if field.is_primitive() {
                let (index, name) = (leaves.len(), names.join("."));
                let descriptor = schema.column(index);
                leaves.push(Self { name, index, types: types_of(&descriptor), descriptor, lists });
                continue;
            }
            // A list wraps a repeated group, which wraps the element.
            let wraps = matches!(info.converted_type(), ConvertedType::LIST | ConvertedType::MAP)
                || !is_named && repetition == Repetition::REPEATED && field.get_fields().len() == 1;
            let fields = field.get_fields().iter().rev();
            open.extend(fields.map(|it| (&**it, names.clone(), level, lists.clone(), !wraps)));
        }
        leaves
    }

    pub(in crate::io) fn column(&self) -> Result<Column> {
        check_rank(self.lists.len() + 1)?;
        let (dtype, meaning) = self.types.ok_or_else(|| {
            Error::unsupported(
                "its type is not supported, as intervals and decimals of over 38 digits are not",
            )
        })?;
        Ok(Column {
            meaning,
            shape: vec![None; self.lists.len()],
            ..Column::new(&self.name, dtype)
        })
    }

    pub(in crate::io) fn meaning(&self) -> Meaning {
        self.types.map_or(Meaning::Plain, |it| it.1)
    }

    pub(in crate::io) fn is_only_nulls(&self) -> bool {
        self.descriptor.logical_type_ref() == Some(&LogicalType::Unknown)
    }

    pub(in crate::io) fn is_single(&self) -> bool {
        self.lists.is_empty()
    }

    pub(in crate::io) fn blame(&self) -> impl Fn(Error) -> Error {
        |error| error.context(format_args!("column `{}`", self.name))
    }
}

fn types_of(column: &ColumnDescPtr) -> Option<(DType, Meaning)> {
    use ConvertedType as Old;
    let digits = |unit: &TimeUnit| match unit {
        TimeUnit::MILLIS => 3,
        TimeUnit::MICROS => 6,
        TimeUnit::NANOS => 9,
    };
    let dtype = match column.physical_type() {
        Physical::BOOLEAN => DType::Bool,
        Physical::INT32 => DType::I32,
        Physical::INT64 => DType::I64,
        // Spark's timestamps. Nanoseconds would not reach its usual last day, in the year 9999.
        Physical::INT96 => {
            return Some((DType::I64, Meaning::Timestamp { digits: 6, is_utc: false }));
        }
        Physical::FLOAT => DType::F32,
        Physical::DOUBLE => DType::F64,
        Physical::BYTE_ARRAY | Physical::FIXED_LEN_BYTE_ARRAY => DType::String,
    };
    let meaning = match (column.logical_type_ref(), column.converted_type()) {
        (Some(LogicalType::Float16), _) => return Some((DType::F16, Meaning::Plain)),
        (Some(LogicalType::Uuid), _) => Meaning::Uuid,
        (Some(LogicalType::Time(it)), _) => {
            Meaning::Time { digits: digits(&it.unit), is_utc: it.is_adjusted_to_u_t_c }
        }
        (Some(LogicalType::Timestamp(it)), _) => {
            Meaning::Timestamp { digits: digits(&it.unit), is_utc: it.is_adjusted_to_u_t_c }
        }
        (_, Old::DECIMAL) => {
            let (precision, scale) = (column.type_precision(), column.type_scale());
            return (precision <= 38)
                .then_some((DType::String, Meaning::Decimal { precision, scale }));
        }
        (_, Old::DATE) => Meaning::Date,
        (_, Old::TIME_MILLIS) => Meaning::Time { digits: 3, is_utc: true },
        (_, Old::TIME_MICROS) => Meaning::Time { digits: 6, is_utc: true },
        (_, Old::TIMESTAMP_MILLIS) => Meaning::Timestamp { digits: 3, is_utc: true },
        (_, Old::TIMESTAMP_MICROS) => Meaning::Timestamp { digits: 6, is_utc: true },
        (_, Old::UTF8 | Old::ENUM | Old::JSON) => Meaning::Plain,
        (_, Old::INTERVAL) => return None,
        _ if dtype == DType::String => Meaning::Binary,
        (_, old) => {
            return Some((
                INTEGERS.iter().find(|it| it.1 == old).map_or(dtype, |it| it.0),
                Meaning::Plain,
            ));
        }
    };
    Some((dtype, meaning))
}

/// The width of an integer type, and whether it has a sign.
pub(super) fn integer(dtype: DType) -> Option<(i8, bool)> {
    INTEGERS.iter().find(|it| it.0 == dtype).map(|it| (it.2, it.3))
}

/// The field for such elements.
pub(super) fn primitive(
    name: &str,
    (dtype, meaning): (DType, Meaning),
    repetition: Repetition,
) -> Result<Type, ParquetError> {
    let unit = |digits| match digits {
        3 => TimeUnit::MILLIS,
        6 => TimeUnit::MICROS,
        _ => TimeUnit::NANOS,
    };
    let (length, logical) = match (meaning, dtype) {
        (Meaning::Date, _) => (-1, Some(LogicalType::Date)),
        (Meaning::Time { digits, is_utc }, _) => {
            (-1, Some(LogicalType::time(is_utc, unit(digits))))
        }
        (Meaning::Timestamp { digits, is_utc }, _) => {
            (-1, Some(LogicalType::timestamp(is_utc, unit(digits))))
        }
        (Meaning::Decimal { precision, scale }, _) => {
            (16, Some(LogicalType::decimal(scale, precision)))
        }
        (Meaning::Uuid, _) => (16, Some(LogicalType::Uuid)),
        (Meaning::Binary, _) | (_, DType::I32 | DType::I64) => (-1, None),
        (_, DType::String) => (-1, Some(LogicalType::String)),
        _ => (-1, integer(dtype).map(|(bits, is_signed)| LogicalType::integer(bits, is_signed))),
    };
    let (length, logical) =
        if dtype == DType::F16 { (2, Some(LogicalType::Float16)) } else { (length, logical) };
    let physical = match dtype {
        _ if length > 0 => Physical::FIXED_LEN_BYTE_ARRAY,
        DType::String => Physical::BYTE_ARRAY,
        DType::Bool => Physical::BOOLEAN,
        DType::F32 => Physical::FLOAT,
        DType::F64 => Physical::DOUBLE,
        DType::I64 | DType::U64 => Physical::INT64,
        _ => Physical::INT32,
    };
    let mut field = Type::primitive_type_builder(name, physical).with_repetition(repetition);
    if let Meaning::Decimal { precision, scale } = meaning {
        field = field.with_precision(precision).with_scale(scale);
    }
    field.with_length(length).with_logical_type(logical).build()
}

/// A date or a time as text, unless it is out of range.
pub(in crate::io) fn iso_8601(meaning: Meaning, count: i64) -> Option<String> {
    let (digits, is_utc, format) = match meaning {
        Meaning::Time { digits, is_utc } => (digits, is_utc, "%T%.f"),
        Meaning::Timestamp { digits, is_utc } => (digits, is_utc, "%FT%T%.f"),
        _ => {
            return Some(
                DateTime::from_timestamp(count.checked_mul(86_400)?, 0)?.date_naive().to_string(),
            );
        }
    };
    let unit = 10_i64.pow(digits);
    let nanoseconds = count.rem_euclid(unit) as u32 * 10_u32.pow(9 - digits);
    let time = DateTime::from_timestamp(count.div_euclid(unit), nanoseconds)?;
    Some(format!("{}{}", time.format(format), if is_utc { "Z" } else { "" }))
}
