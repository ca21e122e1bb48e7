//! The types of fewer than 16 bits that Rust lacks. An element is a byte, with its bits at the low end.

use opweave_plugin::DType;

use crate::support::number::{Convert, Exact};

/// A float with a sign, an exponent and a fraction.
#[derive(Clone, Copy)]
struct Format {
    bits: u32,
    fraction: u32,
    bias: i32,
    /// The code of the greatest finite number. Later ones are NaN, after infinity if there is that.
    greatest: u8,
    has_infinity: bool,
    /// Whether the code of -0 stands for NaN.
    has_one_zero: bool,
}

const E4M3: Format = Format {
    bits: 8,
    fraction: 3,
    bias: 7,
    greatest: 0x7e,
    has_infinity: false,
    has_one_zero: false,
};
const E5M2: Format = Format { fraction: 2, bias: 15, greatest: 0x7b, has_infinity: true, ..E4M3 };
const E4M3UZ: Format = Format { bias: 8, greatest: 0x7f, has_one_zero: true, ..E4M3 };
const E5M2UZ: Format = Format { fraction: 2, bias: 16, ..E4M3UZ };
const E2M1: Format = Format { bits: 4, fraction: 1, bias: 1, greatest: 7, ..E4M3 };

/// 2ⁿ, for a normal result.
const fn power_of_two(n: i32) -> f64 {
    f64::from_bits(((n + 1023) as u64) << 52)
}

/// ⌊log₂ x⌋ for a normal x > 0, and less than -1000 for smaller ones.
fn exponent(x: f64) -> i32 {
    (x.to_bits() >> 52) as i32 - 1023
}

impl Format {
    const fn sign(self) -> u8 {
        1 << (self.bits - 1)
    }

    const fn decode(self, byte: u8) -> f32 {
        let (is_negative, code) = (byte & self.sign() != 0, byte & (self.sign() - 1));
        let (exponent, fraction) = (code >> self.fraction, code & ((1 << self.fraction) - 1));
        let size = if self.has_infinity && code == self.greatest + 1 {
            f64::INFINITY
        } else if code > self.greatest || self.has_one_zero && is_negative && code == 0 {
            f64::NAN
        } else if exponent == 0 {
            fraction as f64 * power_of_two(1 - self.bias - self.fraction as i32)
        } else {
            let unit = power_of_two(exponent as i32 - self.bias - self.fraction as i32);
            (fraction | 1 << self.fraction) as f64 * unit
        };
        (if is_negative { -size } else { size }) as f32
    }

    /// Rounds to the nearest, with ties to even.
    fn encode(self, x: f64, saturates: bool) -> u8 {
        let sign = if x.is_sign_negative() { self.sign() } else { 0 };
        let has_nan = self.bits == 8;
        let nan = if self.has_one_zero || !has_nan { self.sign() } else { sign | 0x7f };
        if x.is_nan() {
            return nan;
        }
        let size = x.abs().min(1e9);
        let exponent = exponent(size).max(1 - self.bias);
        let units = (size * power_of_two(self.fraction as i32 - exponent)).round_ties_even() as i32;
        match ((exponent + self.bias - 1) << self.fraction) + units {
            0 if self.has_one_zero => 0,
            code if code <= self.greatest.into() => sign | code as u8,
            _ if saturates || !has_nan => sign | self.greatest,
            _ if self.has_infinity => sign | (self.greatest + 1),
            _ => nan,
        }
    }
}

/// Which way a number between two powers of two goes, for `F8E8M0`.
#[derive(Clone, Copy, Default)]
pub(crate) enum Direction {
    #[default]
    Up,
    Down,
    Nearest,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Rounding {
    /// Whether an 8-bit float that is out of range becomes the nearest finite one.
    pub(crate) saturates: bool,
    pub(crate) direction: Direction,
}

fn encode_power(x: f64, Rounding { saturates, direction }: Rounding) -> u8 {
    let (size, least, greatest) = (x.abs(), power_of_two(-127), power_of_two(127));
    if x.is_nan() || !saturates && !(least..=greatest).contains(&size) {
        return u8::MAX;
    }
    let size = size.clamp(least, greatest);
    let below = power_of_two(exponent(size));
    let goes_up = match direction {
        Direction::Up => size > below,
        Direction::Down => false,
        Direction::Nearest => size >= 1.5 * below,
    };
    (exponent(size) + 127) as u8 + u8::from(goes_up)
}

/// The byte for a number in a narrow type. An integer wraps, after a float has been rounded.
pub(crate) fn encode(number: Exact, dtype: DType, rounding: Rounding) -> u8 {
    let integer = || match number {
        Exact::Float(x) => x.round() as i64 as u8,
        _ => u8::from_exact(number),
    };
    let format = match dtype {
        DType::I4 | DType::U4 => return integer() & 15,
        DType::I2 | DType::U2 => return integer() & 3,
        DType::F8E8M0 => return encode_power(f64::from_exact(number), rounding),
        DType::F8E4M3FN => E4M3,
        DType::F8E4M3FNUZ => E4M3UZ,
        DType::F8E5M2 => E5M2,
        DType::F8E5M2FNUZ => E5M2UZ,
        _ => E2M1,
    };
    format.encode(f64::from_exact(number), rounding.saturates)
}

pub(crate) fn is_integer(dtype: DType) -> bool {
    matches!(dtype, DType::I4 | DType::U4 | DType::I2 | DType::U2)
}

/// For a narrow type, the number in the low bits of each byte.
pub(crate) fn values(dtype: DType) -> Option<&'static [f32; 256]> {
    macro_rules! table {
        ($byte:ident => $value:expr) => {{
            static TABLE: [f32; 256] = {
                let (mut table, mut at) = ([0.0; 256], 0);
                while at < 256 {
                    let $byte = at as u8;
                    (table[at], at) = ($value, at + 1);
                }
                table
            };
            &TABLE
        }};
    }

    Some(match dtype {
        DType::U4 => table!(byte => (byte & 15) as f32),
        DType::U2 => table!(byte => (byte & 3) as f32),
        DType::I4 => table!(byte => ((byte << 4) as i8 >> 4) as f32),
        DType::I2 => table!(byte => ((byte << 6) as i8 >> 6) as f32),
        DType::F8E4M3FN => table!(byte => E4M3.decode(byte)),
        DType::F8E4M3FNUZ => table!(byte => E4M3UZ.decode(byte)),
        DType::F8E5M2 => table!(byte => E5M2.decode(byte)),
        DType::F8E5M2FNUZ => table!(byte => E5M2UZ.decode(byte)),
        DType::F4E2M1 => table!(byte => E2M1.decode(byte)),
        DType::F8E8M0 => table!(byte => match byte {
            u8::MAX => f32::NAN,
            _ => power_of_two(byte as i32 - 127) as f32,
        }),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_number_of_every_type_keeps_its_bits() {
        for &dtype in DType::NARROW {
            let values = values(dtype).unwrap();
            for (byte, &value) in values.iter().enumerate().filter(|(_, value)| !value.is_nan()) {
                let code = encode(Exact::Float(value.into()), dtype, Rounding::default());
                assert_eq!(values[usize::from(code)].to_bits(), value.to_bits(), "{dtype} {byte}");
            }
        }
    }
}
