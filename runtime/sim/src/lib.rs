//! attnc's PTX interpreter and sanitizer (internal).
