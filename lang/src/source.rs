//! Source text, and places in it.

use std::ops::Range;

use attnc_ir::{Size, Tensor};
use cranelift_entity::SecondaryMap;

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
    /// From the start of this one to the end of `last`.
    pub(crate) fn to(self, last: Span) -> Span {
        let end = last.end;
        Span { end, ..self }
    }

    /// The bytes, for slicing.
    pub fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

/// Decodes a text file as editors save it: UTF-8, or UTF-16 with a byte-order mark.
///
/// The mark is dropped. A byte that is not text, as in a Latin-1 comment, becomes U+FFFD, which is
/// harmless in a comment and an error anywhere else.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') {
        return Err("the file holds NUL bytes, so it is not text; save it as UTF-8".to_owned());
    }
    Ok(text.into_owned())
}
