//! Tiles that know their layout: in registers, in shared memory, and on their way there.

mod copy;
mod fragments;
pub(crate) mod mma;
mod ring;
mod shared;
pub(crate) mod wgmma;

pub(crate) use copy::{Row, Seat, Source, Team, Transfer, copy_rolled};
pub(crate) use fragments::{Fragments, Weights};
pub(crate) use ring::{Cursor, Ring};
pub(crate) use shared::{CHUNK, PANEL, SharedTile};
