//! Numbers of a file's type, in the type that an input wants.

use super::field::Field;
use crate::base::{Result, ensure};
use crate::io::narrow::SmallFloat;
use crate::io::numbers::{integer_at, integer_range};
use crate::tensor::{DType, bf16, f16};

/// Adds little-endian numbers or booleans.
pub(super) fn push(field: &mut Field, dtype: DType, row: &[u8]) -> Result<()> {
    let mut elements = row.chunks_exact(dtype.size());
    match dtype {
        same if same == field.dtype() => {
            field.bytes.extend_from_slice(row);
            Ok(())
        }
        DType::F16 => {
            push_floats(row, |x| f16::from_le_bytes(x).into(), f16::MANTISSA_DIGITS, field)
        }
        DType::BF16 => {
            push_floats(row, |x| bf16::from_le_bytes(x).into(), bf16::MANTISSA_DIGITS, field)
        }
        DType::F32 => {
            push_floats(row, |x| f32::from_le_bytes(x).into(), f32::MANTISSA_DIGITS, field)
        }
        DType::F64 => push_floats(row, f64::from_le_bytes, f64::MANTISSA_DIGITS, field),
        other => match (integer_range(other), SmallFloat::of(other)) {
            (Some(range), _) => {
                elements.try_for_each(|x| field.push_integer(integer_at(x, &range)))
            }
            (_, Some(float)) => push_floats(row, |[x]| float.value(x), float.digits(), field),
            _ => elements.try_for_each(|flag| field.push_integer((flag != [0]).into())),
        },
    }
}

/// Floats of so many binary `digits` serve as integers only where they cannot have been rounded.
fn push_floats<const WIDTH: usize>(
    row: &[u8],
    widen: impl Fn([u8; WIDTH]) -> f64,
    digits: u32,
    field: &mut Field,
) -> Result<()> {
    let mut values = row.as_chunks().0.iter().copied().map(widen);
    let dtype = field.dtype();
    if dtype != DType::Bool && integer_range(dtype).is_none() {
        return values.try_for_each(|value| field.push_float(value));
    }
    values.try_for_each(|value| {
        ensure!(value.fract() == 0.0, "{value} is not a whole number, which {dtype} needs");
        ensure!(
            value.abs() < (1_u64 << digits) as f64,
            "{value:e} may have been rounded when it was saved as a float; save integers"
        );
        field.push_integer(value as i128)
    })
}
