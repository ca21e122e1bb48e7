//! A constant right operand, packed once.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use opweave_plugin::{Block, DType, Node, Result, Shared, TensorRef};

use super::operand::{self, Panels, Right};
use super::tile::Rows;
use crate::simd::Level;

pub(crate) enum Packed {
    Singles(Shared<Block<f32>>),
    /// They stay as small as they are, and are widened as they are used.
    Halves {
        bits: Shared<Block<u16>>,
        is_f16: bool,
    },
}

impl Packed {
    /// Packs and releases the second input if it is a constant that the tiles can multiply by.
    pub(crate) fn new(node: &Node<'_>, is_transposed: bool) -> Result<Option<Self>> {
        let suits = |b: &TensorRef<'_>| {
            matches!(b.dtype(), DType::F16 | DType::BF16 | DType::F32) && !b.is_empty()
        };
        let constant = node.input(1)?.value().filter(suits);
        let Some((b, &[.., rows, columns])) = constant.map(|b| (b, b.shape())) else {
            return Ok(None);
        };
        let sizes @ [k, n] = if is_transposed { [columns, rows] } else { [rows, columns] };
        if n == 1 {
            return Ok(None);
        }
        let level = Level::new();
        let (panels, len) = (Panels::new(level, n), operand::packed_len(level, b.len(), n));
        let layout = &format!("panels of {k} by {n}, transposed: {is_transposed}");
        let packed = match b.dtype() {
            DType::F32 => Self::Singles(node.shared_block(1, layout, len, |packed| {
                for (first, to) in
                    b.data()?.chunks_exact(k * n).zip(packed.chunks_exact_mut(panels.len(k)))
                {
                    let pack = if is_transposed { operand::pack_columns } else { operand::pack };
                    pack(level, Rows { first, step: columns }, sizes, to);
                }
                Ok(())
            })?),
            dtype => {
                let bits = node.shared_block(1, layout, len, |packed| {
                    let bits = match dtype {
                        DType::F16 => b.data::<f16>()?.reinterpret_cast(),
                        _ => b.data::<bf16>()?.reinterpret_cast(),
                    };
                    for (first, to) in
                        bits.chunks_exact(k * n).zip(packed.chunks_exact_mut(panels.len(k)))
                    {
                        match is_transposed {
                            true => panels.fill(k, to, |row, column| first[column * k + row]),
                            false => operand::pack(level, Rows { first, step: n }, sizes, to),
                        }
                    }
                    Ok(())
                })?;
                Self::Halves { bits, is_f16: dtype == DType::F16 }
            }
        };
        node.release_input(1)?;
        Ok(Some(packed))
    }

    pub(crate) fn right(&self) -> Right<'_> {
        match *self {
            Self::Singles(ref packed) => Right::Packed(packed),
            Self::Halves { ref bits, is_f16 } => Right::Narrow { packed: bits, is_f16 },
        }
    }
}
