//! Loads, stores and atomics, in every state space.

use std::array::from_fn;

use super::Block;
use super::step::Step;
use crate::error::{Result, fail};
use crate::lanes::{Lane, Lanes, Mask, Slot, each};
use crate::launch::Launch;
use crate::memory::Allocation;
use crate::program::{Access, Address, AtomicFn, DATA_WINDOW, PARAM_WINDOW, SHARED_WINDOW, Space};
use crate::sanitize::banks;
use crate::sanitize::shared::Source;

/// The generic address of each lane.
pub type Addresses = [u64; 32];

/// One request's way into global memory. Its lanes mostly stay within one allocation.
pub struct Global<'a> {
    launch: &'a Launch<'a>,
    last: Option<&'a Allocation>,
}

impl<'a> Global<'a> {
    pub fn new(launch: &'a Launch<'a>) -> Self {
        Self { launch, last: None }
    }

    #[inline]
    pub fn find(&mut self, address: u64, len: usize) -> Result<&'a Allocation> {
        match self.last {
            Some(last) if last.contains(address, len as u64) => Ok(last),
            _ => Ok(self
                .last
                .insert(self.launch.device.find(address, len as u64)?)),
        }
    }

    #[inline]
    pub fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let len = bytes.len();
        if let Some(offset) = within(address, DATA_WINDOW) {
            let Some(data) = self.launch.module.data.get(offset..offset + len) else {
                fail!(
                    StrayAccess,
                    "out-of-bounds read of {len} bytes at offset {offset} of the module's variables"
                );
            };
            bytes.copy_from_slice(data);
            return Ok(());
        }
        let allocation = self.find(address, len)?;
        if !allocation.read(address, bytes) {
            let (offset, size) = (address - allocation.start, allocation.len);
            fail!(
                Unwritten,
                "read of unwritten global memory: {len} bytes at offset {offset} of an allocation of {size} bytes"
            );
        }
        Ok(())
    }
}

impl Launch<'_> {
    /// Bytes of one parameter.
    pub(super) fn param(&self, offset: usize, len: usize) -> Result<&[u8]> {
        if !self
            .entry
            .params
            .iter()
            .any(|param| param.start <= offset && offset + len <= param.end)
        {
            fail!(
                StrayAccess,
                "out-of-bounds read: no parameter holds the {len} bytes at offset {offset}"
            );
        }
        Ok(&self.params[offset..offset + len])
    }
}

/// The offset of a generic address in the window that starts at `window`.
#[inline]
pub fn within(address: u64, window: u64) -> Option<usize> {
    (address >> 32 == window >> 32).then_some(address as u32 as usize)
}

#[inline]
pub fn check_aligned(address: u64, bytes: usize) -> Result<()> {
    if address & (bytes as u64 - 1) != 0 {
        fail!(
            Misaligned,
            "misaligned address {address:#x}: the access needs a multiple of {bytes}"
        );
    }
    Ok(())
}

/// The bytes that the lanes of `mask` read between them, when equal addresses overlap wholly.
pub fn distinct_bytes(addresses: &Addresses, mask: Mask, size: impl Fn(usize) -> usize) -> u64 {
    if each(mask)
        .map(|lane| addresses[lane])
        .is_sorted_by(|a, b| a < b)
    {
        return each(mask).map(|lane| size(lane) as u64).sum();
    }
    let mut reads: [_; 32] = from_fn(|lane| {
        (
            addresses[lane],
            if mask >> lane & 1 == 0 {
                0
            } else {
                size(lane) as u64
            },
        )
    });
    reads.sort_unstable();
    reads
        .chunk_by(|a, b| a.0 == b.0)
        .filter_map(<[_]>::last)
        .map(|read| read.1)
        .sum()
}

impl Block<'_> {
    /// The address operand that starts `slots`, as generic addresses.
    #[inline]
    pub(super) fn addresses(&self, step: &Step, slots: &[Slot], address: Address) -> Addresses {
        let registers = &self.warps[step.warp].registers;
        let (low, high) = (registers.get(slots[0]), registers.get(slots[1]));
        let (window, kept) = match address.space {
            Space::Generic | Space::Global => (0, u64::MAX),
            Space::Shared => (SHARED_WINDOW, u32::MAX.into()),
            Space::Param => (PARAM_WINDOW, u32::MAX.into()),
        };
        from_fn(|lane| {
            u64::join(low[lane], high[lane]).wrapping_add_signed(address.offset) & kept | window
        })
    }

    /// The same for an operand that must lie in shared memory, as shared addresses.
    #[inline]
    pub(super) fn shared_addresses(
        &self,
        step: &Step,
        slots: &[Slot],
        address: Address,
        mask: Mask,
    ) -> Result<Lanes> {
        let addresses = self.addresses(step, slots, address);
        if address.space != Space::Shared
            && let Some(lane) =
                each(mask).find(|&lane| within(addresses[lane], SHARED_WINDOW).is_none())
        {
            fail!(
                StrayAccess,
                "the generic address {:#x} of lane {lane} is not in shared memory",
                addresses[lane]
            );
        }
        Ok(addresses.map(|address| address as u32))
    }

    /// The lanes whose addresses are in shared memory. Counts their wavefronts.
    fn shared_lanes(&mut self, addresses: &Addresses, mask: Mask, access: Access) -> Mask {
        let lanes = match access.address.space {
            Space::Global | Space::Param => return 0,
            Space::Shared => mask,
            Space::Generic => each(mask)
                .filter(|&lane| within(addresses[lane], SHARED_WINDOW).is_some())
                .map(|lane| 1 << lane)
                .sum(),
        };
        banks::count(
            &mut self.stats,
            &addresses.map(|address| address as u32),
            lanes,
            access.element * access.count,
        );
        lanes
    }

    pub(super) fn load(&mut self, step: &Step, access: Access) -> Result<()> {
        let addresses = self.addresses(step, step.sources, access.address);
        let size = access.element * access.count;
        let in_shared = self.shared_lanes(&addresses, step.mask, access);
        let mut loaded = [[0; 16]; 32];
        let view = &self.warps[step.warp].view;
        for lane in each(in_shared) {
            let touch = step.touch(Source::Thread, view.stamp(lane), 1 << lane);
            loaded[lane][..size].copy_from_slice(self.shared.read(
                view,
                &touch,
                addresses[lane] as u32,
                size,
            )?);
        }
        let (mut global, mut in_global, mut last) = (Global::new(self.launch), 0, None);
        for lane in each(step.mask & !in_shared) {
            let address = addresses[lane];
            if let Some(last) = last.filter(|&last: &usize| addresses[last] == address) {
                loaded[lane] = loaded[last];
                continue;
            }
            last = Some(lane);
            check_aligned(address, size)?;
            match within(address, PARAM_WINDOW).filter(|_| access.address.space != Space::Global) {
                Some(offset) => {
                    loaded[lane][..size].copy_from_slice(self.launch.param(offset, size)?)
                }
                None => {
                    self.check_not_being_stored(address, size)?;
                    global.read(address, &mut loaded[lane][..size])?;
                    in_global |= 1 << lane;
                }
            }
        }
        self.stats.global_bytes_read += distinct_bytes(&addresses, in_global, |_| size);
        self.deliver(step, access, &loaded);
        Ok(())
    }

    /// Spreads each lane's bytes over the destinations, extended to their width.
    fn deliver(&mut self, step: &Step, access: Access, loaded: &[[u8; 16]; 32]) {
        let registers = &mut self.warps[step.warp].registers;
        let words: &[[u32; 4]; 32] = &bytemuck::cast(*loaded);
        let spare = 32usize.saturating_sub(8 * access.element);
        for (start, slots) in (0..).step_by(access.element).zip(
            step.destinations
                .chunks(step.destinations.len() / access.count),
        ) {
            let low: Lanes = from_fn(|lane| {
                let top = words[lane][start / 4] >> (start % 4 * 8) << spare;
                if access.signed {
                    (top as i32 >> spare) as u32
                } else {
                    top >> spare
                }
            });
            registers.set(slots[0], &low, step.mask);
            if let Some(&slot) = slots.get(1) {
                let high = match (access.element, access.signed) {
                    (8, _) => from_fn(|lane| words[lane][start / 4 + 1]),
                    (_, true) => low.map(|low| (low as i32 >> 31) as u32),
                    (_, false) => [0; 32],
                };
                registers.set(slot, &high, step.mask);
            }
        }
    }

    pub(super) fn store(&mut self, step: &Step, access: Access) -> Result<()> {
        let addresses = self.addresses(step, step.sources, access.address);
        let (size, part) = (access.element * access.count, access.element.min(4));
        let in_shared = self.shared_lanes(&addresses, step.mask, access);
        self.check_not_being_copied(&addresses, step.mask & !in_shared, size)?;
        let warp = &self.warps[step.warp];
        let mut global = Global::new(self.launch);
        for lane in each(step.mask) {
            // Each part's spare bytes are overwritten by the next.
            let mut bytes = [0; 20];
            for (index, &slot) in step.sources[2..].iter().enumerate() {
                bytes[index * part..][..4]
                    .copy_from_slice(&warp.registers.get(slot)[lane].to_le_bytes());
            }
            let address = addresses[lane];
            if in_shared >> lane & 1 != 0 {
                let touch = step.touch(Source::Thread, warp.view.stamp(lane), 1 << lane);
                self.shared
                    .write(&warp.view, &touch, address as u32, &bytes[..size])?;
            } else {
                check_aligned(address, size)?;
                global.find(address, size)?.write(address, &bytes[..size]);
            }
        }
        Ok(())
    }

    /// Blocks with global atomics run one at a time, so a read and a write are atomic enough.
    pub(super) fn atomic(&mut self, step: &Step, access: Access, update: AtomicFn) -> Result<()> {
        let addresses = self.addresses(step, step.sources, access.address);
        let size = access.element;
        let in_shared = self.shared_lanes(&addresses, step.mask, access);
        self.check_not_being_copied(&addresses, step.mask & !in_shared, size)?;
        self.stats.global_bytes_read +=
            distinct_bytes(&addresses, step.mask & !in_shared, |_| size);
        let warp = &self.warps[step.warp];
        let mut global = Global::new(self.launch);
        let mut old = [[0; 16]; 32];
        for lane in each(step.mask) {
            let operand = |index: usize| match size {
                4 => warp
                    .registers
                    .lane::<u32>(&step.sources[2 + index..], lane)
                    .into(),
                _ => warp
                    .registers
                    .lane::<u64>(&step.sources[2 + 2 * index..], lane),
            };
            let updated =
                |old| update(u128::from_le_bytes(old) as u64, operand(0), operand(1)).to_le_bytes();
            let address = addresses[lane];
            if in_shared >> lane & 1 != 0 {
                old[lane][..size].copy_from_slice(self.shared.peek(address as u32, size)?);
                let touch = step.touch(Source::Atomic, warp.view.stamp(lane), 1 << lane);
                self.shared.write(
                    &warp.view,
                    &touch,
                    address as u32,
                    &updated(old[lane])[..size],
                )?;
            } else {
                check_aligned(address, size)?;
                global.read(address, &mut old[lane][..size])?;
                global
                    .find(address, size)?
                    .write(address, &updated(old[lane])[..size]);
            }
        }
        if !step.destinations.is_empty() {
            self.deliver(step, access, &old);
        }
        Ok(())
    }
}
