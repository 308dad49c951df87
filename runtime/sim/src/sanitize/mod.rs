//! What the sanitizer remembers about shared memory, and how it decides what is ordered.

pub mod banks;
pub mod clock;
pub mod shared;
