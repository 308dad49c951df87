//! The formatter.
//!
//! It works on tokens, so no comment can be lost. It sets spaces and indentation, and gives each
//! item and statement a line of its own. Other line breaks are the author's.

mod lines;
mod pieces;

use crate::diagnostic::Diagnostics;
use crate::{Diagnostic, syntax};

/// The source in the standard style, or its syntax errors. Formatting it again changes nothing.
///
/// Lines end as the first line of `source` does.
pub fn format(source: &str) -> Result<String, Vec<Diagnostic>> {
    let mut diagnostics = Diagnostics::default();
    syntax::parse(source, &mut diagnostics);
    if diagnostics.has_errors() {
        return Err(diagnostics.finish());
    }
    let unix = source.replace("\r\n", "\n").replace('\r', "\n");
    let text = lines::lay_out(&pieces::split(&unix));
    let first_line = source.split_once('\n').unwrap_or_default().0;
    Ok(match first_line.ends_with('\r') {
        true => text.replace('\n', "\r\n"),
        false => text,
    })
}
