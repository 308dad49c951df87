//! A warp's register file, which knows the lanes that have been written.

use crate::error::{Error, ErrorKind, Result};
use crate::lanes::{ALL, Lane, Lanes, Mask, Slot, blend, first};
use crate::program::{Program, SlotKind};

pub struct Registers {
    pub values: Vec<Lanes>,
    written: Vec<Mask>,
    /// `written` as a block starts.
    preset: Vec<Mask>,
}

impl Registers {
    pub fn new(program: &Program) -> Self {
        let value = |kind: &SlotKind| {
            [if let SlotKind::Constant(value) = *kind {
                value
            } else {
                0
            }; 32]
        };
        let preset = |kind: &SlotKind| {
            if let SlotKind::Register(_) = kind {
                0
            } else {
                ALL
            }
        };
        Self {
            values: program.slots.iter().map(value).collect(),
            written: Vec::new(),
            preset: program.slots.iter().map(preset).collect(),
        }
    }

    pub fn reset(&mut self) {
        self.written.clone_from(&self.preset);
    }

    #[inline]
    pub fn get(&self, slot: Slot) -> &Lanes {
        &self.values[slot as usize]
    }

    /// One lane of the operand that starts `slots`.
    #[inline]
    pub fn lane<T: Lane>(&self, slots: &[Slot], lane: usize) -> T {
        T::join(
            self.get(slots[0])[lane],
            self.get(slots[T::SLOTS - 1])[lane],
        )
    }

    #[inline]
    pub fn set(&mut self, slot: Slot, values: &Lanes, mask: Mask) {
        blend(&mut self.values[slot as usize], values, mask);
        self.written[slot as usize] |= mask;
    }

    /// Sets as many slots as there are in `slots`.
    #[inline]
    pub fn set_all(&mut self, slots: &[Slot], values: &[Lanes], mask: Mask) {
        for (&slot, values) in slots.iter().zip(values) {
            self.set(slot, values, mask);
        }
    }

    /// Refuses to read a slot in a lane that has not written it.
    #[inline]
    pub fn check_written(&self, program: &Program, slots: &[Slot], mask: Mask) -> Result<()> {
        for &slot in slots {
            let missing = mask & !self.written[slot as usize];
            if missing != 0 {
                return Err(unwritten(program, slot, missing));
            }
        }
        Ok(())
    }
}

#[cold]
fn unwritten(program: &Program, slot: Slot, lanes: Mask) -> Error {
    let message = format!(
        "read of the unwritten register `{}` in lane {}",
        program.register_name(slot),
        first(lanes)
    );
    Error::new(ErrorKind::Unwritten, message)
}
