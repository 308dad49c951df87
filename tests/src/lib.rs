//! attnc's end-to-end tests.
