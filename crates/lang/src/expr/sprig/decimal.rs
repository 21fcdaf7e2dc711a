//! The arithmetic of sprig's `addf` and its like. It is decimal, so that 0.1 and 0.2 make 0.3.

use num_bigint::{BigInt, Sign};

/// The places that a quotient keeps.
const QUOTIENT_PLACES: i32 = 16;

/// `digits` times ten to the power of `exponent`.
pub(super) struct Decimal {
    digits: BigInt,
    exponent: i32,
}

impl Decimal {
    /// The shortest that reads back as `float`. `None` unless that is finite.
    pub fn new(float: f64) -> Option<Self> {
        let (digits, exponent) = crate::gofmt::scientific(float)?;
        let places = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len() as i32);
        Some(Self { digits: digits.replace('.', "").parse().ok()?, exponent: exponent - places })
    }

    pub fn to_float(&self) -> f64 {
        format!("{}e{}", self.digits, self.exponent).parse().unwrap_or(f64::NAN)
    }

    /// About how many digits it takes to write it out, which is what the next operation costs.
    pub fn size(&self) -> usize {
        self.digits.bits() as usize / 3 + self.exponent.unsigned_abs() as usize
    }

    /// The digits for a lower `exponent`.
    fn digits_at(&self, exponent: i32) -> BigInt {
        &self.digits * BigInt::from(10).pow(self.exponent.abs_diff(exponent))
    }

    pub fn plus(self, other: Self) -> Option<Self> {
        let exponent = self.exponent.min(other.exponent);
        Some(Self { digits: self.digits_at(exponent) + other.digits_at(exponent), exponent })
    }

    pub fn minus(self, other: Self) -> Option<Self> {
        self.plus(Self { digits: -other.digits, ..other })
    }

    pub fn times(self, other: Self) -> Option<Self> {
        Some(Self { digits: self.digits * other.digits, exponent: self.exponent + other.exponent })
    }

    /// A half rounds away from zero. `None` for a division by zero.
    pub fn over(self, other: Self) -> Option<Self> {
        let scaled = Self { exponent: self.exponent + QUOTIENT_PLACES, ..self };
        let exponent = scaled.exponent.min(other.exponent);
        let (above, below) = (scaled.digits_at(exponent), other.digits_at(exponent));
        (below.sign() != Sign::NoSign).then(|| {
            let size = (above.magnitude() * 2_u32 + below.magnitude()) / (below.magnitude() * 2_u32);
            Self {
                digits: BigInt::from_biguint(above.sign() * below.sign(), size),
                exponent: -QUOTIENT_PLACES,
            }
        })
    }
}
