//! attnc's intermediate representation and module format (internal).
