//! Tests of the optimiser's passes.

mod properties;
mod random;
mod world;
