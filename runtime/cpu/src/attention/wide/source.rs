//! A tile's keys or values, as the products read them.

use attnc_ir::DType;

use super::KEYS;
use crate::Level;
use crate::attention::keys::Located;
use crate::attention::operands::Operand;
use crate::attention::stage;
use crate::buffer::Buffer;

/// How a tile's elements become the floats that a product broadcasts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Widened,
    /// Two neighbouring bf16 of one key in each word.
    PairedAlong,
    /// The same bf16 of two neighbouring keys in each word.
    PairedAcross,
}

/// Reads a tile in place where it can, and else from a copy.
#[derive(Clone)]
pub(super) struct Source {
    form: Form,
    /// The words of a row that the product reads.
    words: usize,
    staged: Buffer,
    /// The offset and the keys of the tile at hand, if it is read in place.
    stored: Option<(usize, usize)>,
}

impl Source {
    pub fn new(form: Form, words: usize) -> Source {
        Source {
            form,
            words,
            staged: Buffer::new(KEYS * stage::pitch(words)),
            stored: None,
        }
    }

    /// Takes the next tile.
    pub fn take(&mut self, level: Level, operand: &Operand, at: &Located) {
        let (count, pitch) = (at.keys(), stage::pitch(self.words));
        let ready = operand.tensor.dtype == DType::F32
            && [operand.depth, operand.row_step()] == [self.words; 2]
            && count.is_multiple_of(2);
        self.stored = match at.runs().next() {
            Some((Some(place), rows)) if ready && rows == count => {
                Some((operand.offset(place), count))
            }
            _ => None,
        };
        let staged = &mut self.staged[..];
        match self.form {
            _ if self.stored.is_some() => {}
            Form::Widened => {
                stage::widened(level, operand, at, staged, pitch);
                // The key that makes the count even has no weight, but zero times NaN is NaN.
                staged[count * pitch..count.next_multiple_of(2) * pitch].fill(0.0);
            }
            Form::PairedAlong => at.for_each(operand, |key, at| {
                stage::row_of_pairs(operand, at, &mut staged[key * pitch..])
            }),
            Form::PairedAcross => stage::interleaved(level, operand, at, staged, pitch),
        }
    }

    /// The tile's rows from an even `key` on, and their pitch.
    pub fn rows<'a>(&'a self, operand: &'a Operand, key: usize) -> (&'a [f32], usize) {
        let (rows, pitch) = match self.stored {
            Some((offset, keys)) => (
                operand.tensor.elements(offset, keys * self.words),
                self.words,
            ),
            None => (&self.staged[..], stage::pitch(self.words)),
        };
        let row = if self.form == Form::PairedAcross {
            key / 2
        } else {
            key
        };
        (&rows[row * pitch..], pitch)
    }
}
