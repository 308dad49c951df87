//! attnc's end-to-end tests.

pub mod step;
