//! The type modifiers.

use crate::minifloat::{BF16, E4M3, E5M2, F16, F32, Format, TF32};

/// A type. The numbers are widths in bits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Type {
    Predicate,
    Bits(u32),
    Unsigned(u32),
    Signed(u32),
    Float(Format),
    /// Two floats in one register, the first in the low bits.
    Pair(Format),
}

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Predicate,
            "f32" => Self::Float(F32),
            "tf32" => Self::Float(TF32),
            "f16" => Self::Float(F16),
            "bf16" => Self::Float(BF16),
            "f16x2" => Self::Pair(F16),
            "bf16x2" => Self::Pair(BF16),
            "e4m3x2" => Self::Pair(E4M3),
            "e5m2x2" => Self::Pair(E5M2),
            _ => {
                let (class, width) = name.split_at_checked(1)?;
                let bits = 8
                    << ["8", "16", "32", "64"]
                        .iter()
                        .position(|&known| known == width)?;
                match class {
                    "b" => Self::Bits(bits),
                    "u" => Self::Unsigned(bits),
                    "s" => Self::Signed(bits),
                    _ => return None,
                }
            }
        })
    }

    /// The width of a register that holds the type.
    pub fn bits(self) -> u32 {
        match self {
            Self::Predicate => 1,
            Self::Bits(bits) | Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::Float(format) => format.bits().next_power_of_two(),
            Self::Pair(format) => 2 * format.bits(),
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::Float(_) | Self::Pair(_))
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }
}
