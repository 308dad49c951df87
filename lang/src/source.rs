//! Source text, and places in it.

use std::ops::Range;

use attnc_ir::{Size, Tensor};
use cranelift_entity::SecondaryMap;
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

/// A range of bytes of the source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Span {
    /// The first byte.
    pub start: u32,
    /// One past the last byte.
    pub end: u32,
}

/// Where the parts of a raw program were written.
#[derive(Clone, Debug, Default)]
pub struct Spans {
    /// The program's name.
    pub name: Span,
    /// Each tensor's name, where it is declared.
    pub tensors: SecondaryMap<Tensor, Span>,
    /// Each size's name, in the input that it is found from.
    pub sizes: SecondaryMap<Size, Span>,
    /// Each operation's statement.
    pub ops: Vec<Span>,
}

impl Span {
    /// The bytes, for slicing.
    pub fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

/// Decodes a text file as editors save it: UTF-8, or UTF-16 of either order.
///
/// A byte-order mark is dropped. A byte that is not text, as in a Latin-1 comment, becomes U+FFFD,
/// which is harmless in a comment and an error anywhere else.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let (text, ..) = encoding(bytes).decode(bytes);
    if text.contains('\0') {
        return Err("the file is not UTF-8 or UTF-16 text".to_owned());
    }
    Ok(text.into_owned())
}

fn encoding(bytes: &[u8]) -> &'static Encoding {
    match (Encoding::for_bom(bytes), bytes) {
        (Some((marked, _)), _) => marked,
        (None, [1.., 0, ..]) => UTF_16LE,
        (None, [0, 1.., ..]) => UTF_16BE,
        (None, _) => UTF_8,
    }
}
