//! The values of floats of 8 bits and fewer.

use crate::tensor::DType;

/// How the bits of such a type make a number.
#[derive(Clone, Copy)]
pub(super) struct SmallFloat {
    dtype: DType,
    fraction_bits: u8,
    bias: i32,
    /// The bits of the largest finite value.
    largest: u8,
    /// The bit of the sign, or 0.
    sign: u8,
    nan: Option<u8>,
}

impl SmallFloat {
    pub(super) fn of(dtype: DType) -> Option<Self> {
        let (fraction_bits, bias, largest, sign, nan) = match dtype {
            DType::F8E4M3FN => (3, 7, 0x7e, 0x80, Some(0x7f)),
            DType::F8E4M3FNUZ => (3, 8, 0x7f, 0x80, Some(0x80)),
            DType::F8E5M2 => (2, 15, 0x7b, 0x80, Some(0x7e)),
            DType::F8E5M2FNUZ => (2, 16, 0x7f, 0x80, Some(0x80)),
            DType::F8E8M0 => (0, 127, 0xfe, 0, Some(0xff)),
            DType::F4E2M1 => (1, 1, 0x07, 0x08, None),
            _ => return None,
        };
        Some(Self { dtype, fraction_bits, bias, largest, sign, nan })
    }

    /// Those of the significand, in binary.
    pub(super) fn digits(self) -> u32 {
        u32::from(self.fraction_bits) + 1
    }

    pub(super) fn value(self, bits: u8) -> f64 {
        let size = match bits & !self.sign {
            _ if Some(bits) == self.nan => return f64::NAN,
            size if size <= self.largest => self.size(size),
            size if Some(size) == self.infinity() => f64::INFINITY,
            _ => return f64::NAN,
        };
        if bits & self.sign == 0 { size } else { -size }
    }

    /// The bits of the nearest value, unless that is beyond the type's range.
    pub(super) fn nearest(self, value: f64) -> Option<u8> {
        if value.is_nan() {
            return self.nan;
        }
        let (mut low, mut high) = (0, self.largest + 1);
        while low < high {
            let middle = low + (high - low) / 2;
            let tie = (self.size(middle) + self.size(middle + 1)) / 2.0;
            let stays_at_tie = self.fraction_bits > 0 && middle % 2 == 0;
            match value.abs() < tie || value.abs() == tie && stays_at_tie {
                true => high = middle,
                false => low = middle + 1,
            }
        }
        let size = match low <= self.largest {
            true => low,
            false => self.infinity().filter(|_| value.is_infinite())?,
        };
        match size | self.sign {
            _ if self.sign == 0 => (value > 0.0).then_some(size),
            negative if value.is_sign_negative() && Some(negative) != self.nan => Some(negative),
            _ => Some(size),
        }
    }

    fn infinity(self) -> Option<u8> {
        (self.dtype == DType::F8E5M2).then_some(self.largest + 1)
    }

    /// What bits without a sign would stand for if none were special.
    fn size(self, bits: u8) -> f64 {
        let one = 1 << self.fraction_bits;
        let (exponent, digits) = match i32::from(bits / one) {
            0 if self.fraction_bits > 0 => (1, bits),
            exponent => (exponent, one + bits % one),
        };
        let exponent = exponent - self.bias - i32::from(self.fraction_bits);
        f64::from(digits) * f64::from_bits(((1023 + exponent) as u64) << 52)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_has_its_range_and_gets_its_values_back() {
        for (dtype, least, most) in [
            (DType::F8E4M3FN, -9, 448.0),
            (DType::F8E4M3FNUZ, -10, 240.0),
            (DType::F8E5M2, -16, 57344.0),
            (DType::F8E5M2FNUZ, -17, 57344.0),
            (DType::F8E8M0, -127, 2_f64.powi(127)),
            (DType::F4E2M1, -1, 6.0),
        ] {
            let float = SmallFloat::of(dtype).unwrap();
            let all = 0..=if dtype == DType::F4E2M1 { 15 } else { 255 };
            let values = all.map(|bits| (bits, float.value(bits))).filter(|(_, it)| !it.is_nan());
            assert!(values.clone().all(|(bits, value)| float.nearest(value) == Some(bits)));
            let mut positive = values.map(|(_, it)| it).filter(|it| it.is_finite() && *it > 0.0);
            let ends = [positive.next(), positive.next_back()];
            assert_eq!(ends, [Some(2_f64.powi(least)), Some(most)], "{dtype}");
            assert_eq!(float.nearest(2.0 * most), None);
        }
    }

    #[test]
    fn ties_go_to_even_bits_and_nothing_is_rounded_to_nan() {
        let round = |dtype, x| SmallFloat::of(dtype).and_then(|it| Some(it.value(it.nearest(x)?)));
        let found = [17.0, 19.0, -464.0, 465.0].map(|x| round(DType::F8E4M3FN, x));
        assert_eq!(found, [Some(16.0), Some(20.0), Some(-448.0), None]);
        assert_eq!(round(DType::F8E4M3FNUZ, -1e-9), Some(0.0));
        assert_eq!([0.0, -1.0].map(|x| round(DType::F8E8M0, x)), [None; 2]);
        assert_eq!(round(DType::F4E2M1, f64::NAN), None);
    }
}
