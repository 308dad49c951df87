//! Rectangles, and the registers that hold a value over one.

use std::ops::BitOr;
use std::sync::Arc;

use bytemuck::Pod;

use crate::buffer::Buffer;
use crate::simd::MAX_LANES;

/// The longest side of a rectangle.
pub(crate) const MAX_SIDE: usize = 256;
/// The most elements in a rectangle.
pub(crate) const MAX_AREA: usize = 2048;

/// The values that an operator takes at a time. Every register has so many to spare, so a row may
/// be written in whole chunks, and spill into the next.
pub(super) const CHUNK: usize = MAX_LANES;

/// The sides of a rectangle, neither of them zero. The inner side is adjacent in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Extent {
    pub outer: usize,
    pub inner: usize,
}

/// Along which sides of the rectangle a value varies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Shape {
    Uniform = 0b00,
    Outer = 0b01,
    Inner = 0b10,
    Full = 0b11,
}

/// The type of a register's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Kind {
    /// Also holds booleans, as 0 and 1.
    I32,
    /// For the integers that are not known to fit an `i32`.
    I64,
    F32,
}

/// An array of values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Register {
    pub number: usize,
    pub kind: Kind,
    pub shape: Shape,
}

/// The memory of some bytecode's registers. Those that are never live together share a slot.
pub(super) struct File {
    /// For each register.
    pub slot_of: Arc<[usize]>,
    pub slots: Vec<Buffer>,
}

/// Every register of a [`File`] but the one that is being written.
#[derive(Clone, Copy)]
pub(super) struct Sources<'a> {
    slot_of: &'a [usize],
    before: &'a [Buffer],
    after: &'a [Buffer],
}

/// A register's value, if it is an integer.
pub(super) trait Integer: Pod + Ord + Into<i64> {
    fn wrapping_from(x: i64) -> Self;
}

impl Extent {
    pub const ONE: Extent = Extent::row(1);

    pub const fn row(inner: usize) -> Extent {
        Extent { outer: 1, inner }
    }

    #[inline(always)]
    pub fn area(self) -> usize {
        self.outer * self.inner
    }
}

impl Shape {
    /// The values that a register of this shape has for a rectangle.
    #[inline(always)]
    pub fn count(self, extent: Extent) -> usize {
        match self {
            Shape::Uniform => 1,
            Shape::Outer => extent.outer,
            Shape::Inner => extent.inner,
            Shape::Full => extent.area(),
        }
    }

    /// The most values for any rectangle.
    pub(super) fn capacity(self) -> usize {
        match self {
            Shape::Uniform => 1,
            Shape::Outer | Shape::Inner => MAX_SIDE,
            Shape::Full => MAX_AREA,
        }
    }

    /// The values that a register has room for. Full ones are staggered: a processor takes a load for
    /// one that depends on a store if their addresses are a multiple of 4 KiB apart.
    pub(super) fn room(self) -> usize {
        const STAGGER: usize = 19 * CHUNK;
        self.capacity() + if self == Shape::Full { STAGGER } else { CHUNK }
    }

    /// Where a register of this shape has its value for an element.
    #[inline(always)]
    pub(super) fn index(self, extent: Extent, outer: usize, inner: usize) -> usize {
        match self {
            Shape::Uniform => 0,
            Shape::Outer => outer,
            Shape::Inner => inner,
            Shape::Full => outer * extent.inner + inner,
        }
    }

    /// A rectangle with 1 for each side along which this shape does not vary.
    #[inline(always)]
    pub(super) fn collapse(self, extent: Extent) -> Extent {
        let side = |along, len| if self | along == self { len } else { 1 };
        Extent {
            outer: side(Shape::Outer, extent.outer),
            inner: side(Shape::Inner, extent.inner),
        }
    }
}

impl BitOr for Shape {
    type Output = Shape;

    /// The shape that varies wherever either does.
    #[inline(always)]
    fn bitor(self, other: Shape) -> Shape {
        [Shape::Uniform, Shape::Outer, Shape::Inner, Shape::Full][self as usize | other as usize]
    }
}

impl Kind {
    pub fn bytes(self) -> usize {
        match self {
            Kind::I32 | Kind::F32 => 4,
            Kind::I64 => 8,
        }
    }
}

impl File {
    /// All of a register, with its spare values.
    #[inline(always)]
    pub fn get<T: Pod>(&self, register: Register) -> &[T] {
        self.slots[self.slot_of[register.number]].cast()
    }

    #[inline(always)]
    pub fn get_mut<T: Pod>(&mut self, register: Register) -> &mut [T] {
        self.slots[self.slot_of[register.number]].cast_mut()
    }

    /// Exchanges a register's memory for some of the same size.
    #[inline(always)]
    pub fn swap(&mut self, register: Register, other: &mut Buffer) {
        let own = &mut self.slots[self.slot_of[register.number]];
        assert_eq!(own.len(), other.len());
        std::mem::swap(own, other);
    }

    #[inline(always)]
    pub fn sources(&self) -> Sources<'_> {
        Sources {
            slot_of: &self.slot_of,
            before: &self.slots,
            after: &[],
        }
    }

    /// Lends one register for writing, and the others for reading.
    #[inline(always)]
    pub fn split(&mut self, written: Register) -> (Sources<'_>, &mut Buffer) {
        let (before, rest) = self.slots.split_at_mut(self.slot_of[written.number]);
        let (own, after) = rest.split_at_mut(1);
        let sources = Sources {
            slot_of: &self.slot_of,
            before,
            after,
        };
        (sources, &mut own[0])
    }
}

impl<'a> Sources<'a> {
    /// All of a register, with its spare values.
    #[inline(always)]
    pub fn get<T: Pod>(self, register: Register) -> &'a [T] {
        self.buffer(register).cast()
    }

    #[inline(always)]
    pub fn buffer(self, register: Register) -> &'a Buffer {
        let slot = self.slot_of[register.number];
        match self.before.get(slot) {
            Some(buffer) => buffer,
            None => &self.after[slot - self.before.len() - 1],
        }
    }
}

impl Integer for i32 {
    #[inline(always)]
    fn wrapping_from(x: i64) -> i32 {
        x as i32
    }
}

impl Integer for i64 {
    #[inline(always)]
    fn wrapping_from(x: i64) -> i64 {
        x
    }
}

/// Evaluates `$body` with `$T` as the [`Integer`] that a register holds.
macro_rules! with_integer {
    ($register:expr, $T:ident => $body:expr) => {
        match $register.kind {
            $crate::code::register::Kind::I32 => {
                type $T = i32;
                $body
            }
            $crate::code::register::Kind::I64 => {
                type $T = i64;
                $body
            }
            $crate::code::register::Kind::F32 => unreachable!("the register holds integers"),
        }
    };
}
pub(super) use with_integer;

/// Evaluates `$body` with `$T` as a type that has the size of a register's values.
macro_rules! with_bits {
    ($register:expr, $T:ident => $body:expr) => {
        match $register.kind {
            $crate::code::register::Kind::I32 | $crate::code::register::Kind::F32 => {
                type $T = u32;
                $body
            }
            $crate::code::register::Kind::I64 => {
                type $T = u64;
                $body
            }
        }
    };
}
pub(super) use with_bits;
