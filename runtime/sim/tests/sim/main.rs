//! The interpreter's tests. The calibration corpus is in the workspace's end-to-end tests.

mod collectives;
mod device;
mod hopper;
mod kernel;
mod parsing;
mod sanitizer;
mod scalars;
mod stats;
