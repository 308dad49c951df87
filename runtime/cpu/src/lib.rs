//! attnc's SIMD backend (internal).
