//! A block's shared memory, with the last write and the reads since for every byte.
//!
//! One cell stands for 16 bytes until an access covers only part of them; then each byte gets a
//! cell of its own. Asynchronous operations move their data when they are issued: nobody may look
//! before the wait, so only the stamps need to say that they are still in flight.

use std::ops::Range;

use super::clock::{Order, Stamp, View};
use crate::error::{Error, ErrorKind, Result, fail};
use crate::lanes::{Mask, each};
use crate::program::SHARED_START;

const GRANULE: usize = 16;

/// The kind of instruction behind an access.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Source {
    /// Nothing has written the byte.
    #[default]
    Nothing,
    Thread,
    Atomic,
    Copy,
    Tensor,
    Wgmma,
    Mbarrier,
}

/// One access, by some lanes of the warp whose view goes with it.
#[derive(Clone, Copy, Default)]
pub struct Touch {
    pub source: Source,
    pub stamp: Stamp,
    pub lanes: Mask,
    pub line: u32,
}

/// What a later write must be ordered after, besides the last write. Each warp has one of each.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Record {
    Read,
    AsyncRead,
    /// An unordered write that did no harm: an atomic, or a store of the value already there.
    Twin,
}

#[derive(Clone, Copy, Default)]
struct Cell {
    write: Touch,
    /// For each kind of [`Record`], the warps that have one here.
    records: [u32; 3],
}

#[derive(Clone, Copy, Default)]
struct Granule {
    /// Where the cells of its bytes start, or 0 if it has never been split.
    bytes: u32,
    split: bool,
}

pub struct Shared {
    data: Vec<u8>,
    granules: Vec<Granule>,
    /// One for each granule, then those of bytes.
    cells: Vec<Cell>,
    /// By warp and kind, then by cell. Valid where the cell says so.
    records: Vec<[Vec<Touch>; 3]>,
}

impl Record {
    /// The reads come first.
    const ALL: [Self; 3] = [Self::Read, Self::AsyncRead, Self::Twin];
}

impl Source {
    fn is_async_proxy(self) -> bool {
        matches!(self, Self::Tensor | Self::Wgmma)
    }
}

impl Shared {
    pub fn new(bytes: usize, warps: usize) -> Self {
        let granules = vec![Granule::default(); bytes.div_ceil(GRANULE)];
        Self {
            data: vec![0; bytes],
            granules,
            cells: Vec::new(),
            records: vec![Default::default(); warps],
        }
    }

    pub fn reset(&mut self) {
        self.granules.fill(Granule::default());
        self.cells.clear();
        self.cells.resize(self.granules.len(), Cell::default());
    }

    #[inline]
    pub fn check_range(&self, address: u32, len: u64) -> Result<()> {
        let (offset, size) = (address.wrapping_sub(SHARED_START), self.data.len());
        if u64::from(offset) + len > size as u64 {
            let offset = offset as i32;
            fail!(
                StrayAccess,
                "out-of-bounds access to {len} bytes at offset {offset} of the block's {size} bytes of shared memory"
            );
        }
        Ok(())
    }

    /// The offsets of an access of up to 16 bytes, whose size is a power of two.
    #[inline]
    fn locate(&self, address: u32, len: usize) -> Result<Range<usize>> {
        self.check_range(address, len as u64)?;
        let offset = (address - SHARED_START) as usize;
        if offset & (len - 1) != 0 {
            fail!(
                Misaligned,
                "misaligned access to {len} bytes at offset {offset} of shared memory"
            );
        }
        Ok(offset..offset + len)
    }

    #[inline]
    pub fn read(&mut self, view: &View, touch: &Touch, address: u32, len: usize) -> Result<&[u8]> {
        let bytes = self.locate(address, len)?;
        let kind = if touch.source.is_async_proxy() {
            Record::AsyncRead
        } else {
            Record::Read
        };
        for index in self.cells_of(&bytes) {
            let Cell { write, records } = &self.cells[index];
            let plain = !matches!(write.source, Source::Nothing | Source::Mbarrier)
                && records[Record::Twin as usize] == 0;
            if !plain || !follows_write(view, touch, write) {
                self.check_written(view, touch, "read", index, bytes.start)?;
                self.check_atomics(view, touch, "read", index, bytes.start)?;
            }
            self.record(index, view.warp as usize, kind, touch);
        }
        Ok(&self.data[bytes])
    }

    /// Requires order after the last plain write, or after a store of the same value.
    #[cold]
    fn check_written(
        &self,
        view: &View,
        touch: &Touch,
        access: &str,
        index: usize,
        offset: usize,
    ) -> Result<()> {
        let write = &self.cells[index].write;
        let mut twins = self.records_of(index, Record::Twin);
        let follows_store = |(warp, twin): (usize, &Touch)| {
            twin.source == Source::Thread && follows_lanes(view, touch, warp, twin)
        };
        match write.source {
            Source::Nothing => fail!(
                Unwritten,
                "read of unwritten shared memory at offset {offset}"
            ),
            Source::Mbarrier => Err(misuse_of_mbarrier(write, offset)),
            _ if follows_write(view, touch, write) || twins.any(follows_store) => Ok(()),
            _ => Err(hazard(view, touch, access, write, "write", offset)),
        }
    }

    /// Requires order after every atomic since the last plain write.
    #[cold]
    fn check_atomics(
        &self,
        view: &View,
        touch: &Touch,
        access: &str,
        index: usize,
        offset: usize,
    ) -> Result<()> {
        let mut twins = self.records_of(index, Record::Twin);
        match twins.find(|&(warp, twin)| {
            twin.source == Source::Atomic && !follows_lanes(view, touch, warp, twin)
        }) {
            Some((_, twin)) => Err(hazard(view, touch, access, twin, "write", offset)),
            None => Ok(()),
        }
    }

    #[inline]
    pub fn write(&mut self, view: &View, touch: &Touch, address: u32, value: &[u8]) -> Result<()> {
        let bytes = self.locate(address, value.len())?;
        let mut all_new = true;
        for index in self.cells_of(&bytes) {
            let last = self.cells[index].write;
            let ordered = last.source == Source::Nothing || follows_write(view, touch, &last);
            let twin = match (last.source, touch.source) {
                (Source::Mbarrier, _) => return Err(misuse_of_mbarrier(&last, bytes.start)),
                // The plain write stays the last, so that every atomic is held against it.
                (_, Source::Atomic) => true,
                (Source::Thread, Source::Thread) => !ordered && self.data[bytes.clone()] == *value,
                _ => false,
            };
            if twin {
                if touch.source == Source::Atomic {
                    self.check_written(view, touch, "write", index, bytes.start)?;
                    self.check_records(view, touch, index, bytes.start, &Record::ALL[..2])?;
                } else {
                    self.check_atomics(view, touch, "write", index, bytes.start)?;
                }
                self.record(index, view.warp as usize, Record::Twin, touch);
                all_new = false;
                continue;
            }
            if !ordered {
                return Err(hazard(view, touch, "write", &last, "write", bytes.start));
            }
            self.check_records(view, touch, index, bytes.start, &Record::ALL)?;
            self.cells[index] = Cell {
                write: *touch,
                records: [0; 3],
            };
        }
        if all_new && value.len() == GRANULE {
            let granule = bytes.start / GRANULE;
            self.granules[granule].split = false;
            self.cells[granule] = Cell {
                write: *touch,
                records: [0; 3],
            };
        }
        self.data[bytes].copy_from_slice(value);
        Ok(())
    }

    /// The value that an atomic will replace. Its write checks the order.
    pub fn peek(&mut self, address: u32, len: usize) -> Result<&[u8]> {
        let bytes = self.locate(address, len)?;
        if self
            .cells_of(&bytes)
            .any(|index| self.cells[index].write.source == Source::Nothing)
        {
            fail!(
                Unwritten,
                "read of unwritten shared memory at offset {}",
                bytes.start
            );
        }
        Ok(&self.data[bytes])
    }

    /// Makes the bytes of an invalidated mbarrier plain unwritten memory.
    pub fn forget(&mut self, address: u32, len: usize) -> Result<()> {
        let cells = self.cells_of(&self.locate(address, len)?);
        self.cells[cells].fill(Cell::default());
        Ok(())
    }

    #[inline]
    fn check_records(
        &self,
        view: &View,
        touch: &Touch,
        index: usize,
        offset: usize,
        kinds: &[Record],
    ) -> Result<()> {
        for &kind in kinds {
            for (warp, earlier) in self.records_of(index, kind) {
                let ordered = match kind {
                    Record::Read => follows_read(view, touch, warp, earlier),
                    Record::AsyncRead => view.knows(touch.lanes, earlier.stamp, Order::Seen),
                    Record::Twin => follows_lanes(view, touch, warp, earlier),
                };
                if !ordered {
                    let access = if kind == Record::Twin {
                        "write"
                    } else {
                        "read"
                    };
                    return Err(hazard(view, touch, "write", earlier, access, offset));
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn records_of(&self, index: usize, kind: Record) -> impl Iterator<Item = (usize, &Touch)> {
        each(self.cells[index].records[kind as usize])
            .map(move |warp| (warp, &self.records[warp][kind as usize][index]))
    }

    #[inline]
    fn record(&mut self, index: usize, warp: usize, kind: Record, touch: &Touch) {
        let table = &mut self.records[warp][kind as usize];
        if table.len() <= index {
            table.resize(self.cells.len(), Touch::default());
        }
        let (warps, record) = (
            &mut self.cells[index].records[kind as usize],
            &mut table[index],
        );
        let simultaneous = *warps >> warp & 1 != 0 && record.stamp.time == touch.stamp.time;
        *record = Touch {
            lanes: touch.lanes | if simultaneous { record.lanes } else { 0 },
            ..*touch
        };
        *warps |= 1 << warp;
    }

    #[inline]
    fn cells_of(&mut self, bytes: &Range<usize>) -> Range<usize> {
        let granule = bytes.start / GRANULE;
        if !self.granules[granule].split {
            if bytes.len() == GRANULE {
                return granule..granule + 1;
            }
            self.split(granule);
        }
        let first = self.granules[granule].bytes as usize + bytes.start % GRANULE;
        first..first + bytes.len()
    }

    fn split(&mut self, granule: usize) {
        if self.granules[granule].bytes == 0 {
            self.granules[granule].bytes = self.cells.len() as u32;
            self.cells
                .resize(self.cells.len() + GRANULE, Cell::default());
        }
        self.granules[granule].split = true;
        let (first, cell) = (self.granules[granule].bytes as usize, self.cells[granule]);
        self.cells[first..first + GRANULE].fill(cell);
        for (kind, warps) in cell.records.into_iter().enumerate() {
            for warp in each(warps) {
                let table = &mut self.records[warp][kind];
                table.resize(table.len().max(first + GRANULE), Touch::default());
                let record = table[granule];
                table[first..first + GRANULE].fill(record);
            }
        }
    }
}

/// Whether `ordered` holds for plain order and, on the way into the async proxy, for fenced order.
#[inline]
fn follows(touch: &Touch, earlier: &Touch, ordered: impl Fn(Order) -> bool) -> bool {
    let crosses = touch.source.is_async_proxy() && !earlier.source.is_async_proxy();
    ordered(Order::Seen) && (!crosses || ordered(Order::Fenced))
}

#[inline]
fn follows_write(view: &View, touch: &Touch, write: &Touch) -> bool {
    follows(touch, write, |order| {
        view.knows(touch.lanes, write.stamp, order)
    })
}

#[inline]
fn follows_read(view: &View, touch: &Touch, warp: usize, read: &Touch) -> bool {
    let whole = Stamp {
        agent: view.agents.warp_reads(warp as u32),
        time: read.stamp.time,
    };
    follows(touch, read, |order| {
        view.knows(touch.lanes, whole, order) || knows_lanes(view, touch, warp, read, order)
    })
}

fn follows_lanes(view: &View, touch: &Touch, warp: usize, earlier: &Touch) -> bool {
    follows(touch, earlier, |order| {
        knows_lanes(view, touch, warp, earlier, order)
    })
}

fn knows_lanes(view: &View, touch: &Touch, warp: usize, earlier: &Touch, order: Order) -> bool {
    each(earlier.lanes).all(|lane| {
        view.knows(
            touch.lanes,
            Stamp {
                agent: (32 * warp + lane) as u32,
                ..earlier.stamp
            },
            order,
        )
    })
}

#[cold]
fn misuse_of_mbarrier(init: &Touch, offset: usize) -> Error {
    let line = init.line;
    let message = format!(
        "offset {offset} of shared memory holds the mbarrier initialised on line {line}; `mbarrier.inval` must come first"
    );
    Error::new(ErrorKind::Protocol, message)
}

/// Explains why `touch` is not ordered after `earlier`.
#[cold]
fn hazard(
    view: &View,
    touch: &Touch,
    access: &str,
    earlier: &Touch,
    earlier_access: &str,
    offset: usize,
) -> Error {
    let (line, thread) = (earlier.line, earlier.stamp.agent);
    let warp = thread as usize / 32;
    let plain = Touch {
        source: Source::Thread,
        ..*touch
    };
    let seen = match earlier.source {
        Source::Thread if earlier_access == "read" => follows_read(view, &plain, warp, earlier),
        _ => follows_write(view, &plain, earlier),
    };
    let (kind, cause) = match earlier.source {
        _ if seen && touch.source.is_async_proxy() => {
            (ErrorKind::MissingFence, "missing `fence.proxy.async`")
        }
        Source::Copy => (
            ErrorKind::MissingWait,
            "missing wait for a `cp.async`, or missing barrier after the wait",
        ),
        Source::Tensor => (ErrorKind::MissingWait, "missing wait for a bulk copy"),
        Source::Wgmma => (
            ErrorKind::MissingWait,
            "missing `wgmma.wait_group`, or missing barrier after the wait",
        ),
        _ => (ErrorKind::Race, "race"),
    };
    let by = match earlier.source {
        Source::Thread | Source::Atomic => format!(" by warp {warp}"),
        _ => String::new(),
    };
    let message = format!(
        "{cause}: this {access} at offset {offset} of shared memory is not ordered after the {earlier_access}{by} on line {line}"
    );
    Error::new(kind, message)
}
