//! Compiles attention programs to tensor-core PTX, from build.rs or at run time.
