//! The attnc language: parser, diagnostics and formatter (internal).
