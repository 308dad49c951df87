//! Diagnostics together with the source that they point at.

use std::fmt;

use attnc_lang::{Diagnostic, render_json, render_text};

/// Why a source was refused.
///
/// It displays as the compiler's diagnostics, each with its place in the source and a way out.
#[derive(Clone)]
pub struct Error(pub(crate) Box<Report>);

/// The diagnostics of one source.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub(crate) file: String,
    pub(crate) source: String,
    pub(crate) diagnostics: Vec<Diagnostic>,
}

impl Report {
    /// For people; empty if there is nothing to say.
    pub fn render(&self, colour: bool) -> String {
        render_text(&self.diagnostics, &self.file, &self.source, colour)
    }

    /// For tools: one JSON object on each line.
    pub fn json(&self) -> String {
        render_json(&self.diagnostics, &self.file, &self.source)
    }

    pub(crate) fn refuse(mut self, diagnostic: Diagnostic) -> Error {
        self.diagnostics.push(diagnostic);
        Error(Box::new(self))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0.render(false).trim_end())
    }
}

/// The same as `Display`, on lines of its own: `unwrap` and `main` show errors this way.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "\n{self}")
    }
}

impl std::error::Error for Error {}
