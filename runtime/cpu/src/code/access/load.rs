//! Fills a register from a tensor. What is out of range reads as zero.

use std::ops::Range;

use attnc_ir::DType;
use bytemuck::Pod;

use super::side::Windows;
use super::{Positions, Row};
use crate::buffer::Buffer;
use crate::code::register::MAX_SIDE;
use crate::level::{Level, with_simd};
use crate::simd::convert::{Bits, Truth, Widen, with_float};
use crate::simd::rows::{self, Pitched, Source};
use crate::simd::{CACHE_LINE, MAX_LANES, Simd, prefetch, vectorised};
use crate::tensor::Strided;

/// Evaluates `$body` with `$T` as what reads elements of a type into 32-bit lanes.
macro_rules! with_lanes {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            DType::Bool => {
                type $T = Truth;
                $body
            }
            DType::I8 => {
                type $T = Bits<i8>;
                $body
            }
            DType::U8 => {
                type $T = Bits<u8>;
                $body
            }
            dtype => with_float!(if dtype == DType::I32 { DType::F32 } else { dtype }, $T => $body),
        }
    };
}

/// How loads prefetch what the next rectangle will read.
#[derive(Default)]
pub(in crate::code) struct Lookahead {
    /// The addresses that the caller is to prefetch. It never grows: the rest is prefetched at once.
    pub deferred: Vec<Range<usize>>,
    /// Whether the next rectangle has the rows after this one's.
    pub goes_down: bool,
}

/// `spare` has the room of a full register.
pub(in crate::code) fn load(
    level: Level,
    at: Positions,
    spare: &mut Buffer,
    lookahead: &mut Lookahead,
    to: &mut Buffer,
) {
    if !reads_down_columns(level, &at) {
        return load_rows(level, &at, lookahead.goes_down, spare, to);
    }
    let down = at.transposed();
    let height = down.rows.len;
    let starts = &mut spare.cast_mut()[..height];
    let found = &mut *starts;
    let run = with_simd!(level, simd => vectorised!(simd, down.find_runs(found)));
    let Some(run) = run.filter(|run| run.len() >= level.lanes() && at.columns.may_read_around)
    else {
        load_rows(level, &down, false, to, spare);
        let width = down.columns.len;
        let loaded = Pitched {
            count: height,
            pitch: width,
        };
        return with_simd!(level, simd => vectorised!(simd, {
            rows::transpose(simd, Source::new(spare), loaded, width, to);
        }));
    };
    // Along a shared axis the rows overlap.
    if at.shared_axis.is_none() {
        prefetch_beyond(at.tensor, starts, run.len(), &mut lookahead.deferred);
    }
    to[..run.start * height].fill(0.0);
    to[run.end * height..down.columns.len * height].fill(0.0);
    let to = &mut to[run.start * height..];
    with_simd!(level, simd => with_lanes!(at.tensor.dtype, T => vectorised!(simd, {
        rows::transpose(simd, at.tensor.source::<T>(), &*starts, run.len(), to);
    })));
}

/// Whether the adjacent elements lie down the columns, as a bias's do when rows take the lanes.
fn reads_down_columns(level: Level, at: &Positions) -> bool {
    let has_32_bit_values = !matches!(at.tensor.dtype, DType::I64 | DType::U32);
    at.columns.run.is_none()
        && (at.columns.windows.vectors == 0 || at.columns.len < at.rows.len)
        && at.rows.run.is_some()
        && at.full.is_empty()
        && at.rows.len.min(at.columns.len) >= level.lanes()
        && has_32_bit_values
}

/// Asks for what follows each row. A score's or a mask's next tile will read that, and there are too
/// many such rows for the processor to follow.
fn prefetch_beyond(
    tensor: &Strided,
    starts: &[usize],
    width: usize,
    deferred: &mut Vec<Range<usize>>,
) {
    let bytes = width * tensor.dtype.bytes();
    for &start in starts {
        let end = tensor.address(start) + bytes;
        if deferred.len() < deferred.capacity() {
            deferred.push(end..end + bytes);
        } else {
            (end..end + bytes).step_by(CACHE_LINE).for_each(prefetch);
        }
    }
}

fn load_rows(level: Level, at: &Positions, goes_down: bool, spare: &mut Buffer, to: &mut Buffer) {
    with_simd!(level, simd => match at.tensor.dtype {
        DType::U32 => load_wide::<_, u32>(simd, at, to),
        DType::I64 => load_wide::<_, i64>(simd, at, to),
        dtype => with_lanes!(dtype, T => load_lanes::<_, T>(simd, at, goes_down, spare, to)),
    });
}

fn load_wide<S: Simd, T: Pod + Into<i64>>(simd: S, at: &Positions, to: &mut Buffer) {
    vectorised!(simd, {
        for_each_row(
            at,
            to.cast_mut::<i64>(),
            |_, _| false,
            #[inline(always)]
            |from: &[T], to| {
                for (to, &x) in to.iter_mut().zip(from) {
                    *to = x.into();
                }
            },
        );
    });
}

/// Fills a register of 32-bit values. Integers only pass through the lanes, as their bits.
fn load_lanes<S: Simd, T: Widen>(
    simd: S,
    at: &Positions,
    goes_down: bool,
    spare: &mut Buffer,
    to: &mut Buffer,
) {
    vectorised!(simd, {
        if at.columns.len < S::LANES {
            let stored = read_short_rows::<T>(at, spare.cast_mut());
            return T::widen(simd, stored, &mut to[..stored.len()]);
        }
        if let Some(indices) = at.indices_into_table(2 * S::LANES) {
            return look_up::<S, T>(simd, at.tensor, indices, to);
        }
        if at.rows.len > 1 && at.columns.run.is_some() && at.columns.may_read_around {
            let starts = &mut spare.cast_mut()[..at.rows.len];
            if at.find_runs(starts) == Some(0..at.columns.len) {
                let pitch = starts[1].wrapping_sub(starts[0]);
                let ahead = if goes_down {
                    pitch.wrapping_mul(starts.len())
                } else {
                    0
                };
                let from = at.tensor.source::<T>();
                return rows::widen(simd, from, starts, at.columns.len, ahead, to);
            }
        }
        for_each_row(
            at,
            to,
            #[inline(always)]
            |base, to| pick_from_windows::<S, T>(simd, at, base, to),
            #[inline(always)]
            |from, to| T::widen(simd, from, to),
        );
    });
}

/// All elements in order, where they are if they are adjacent, and else in `spare`.
#[inline(always)]
fn read_short_rows<'a, T: Pod>(at: &Positions<'a>, spare: &'a mut [T]) -> &'a [T] {
    let width = at.columns.len;
    let area = at.rows.len * width;
    if let Some(rows) = at
        .as_matrix()
        .filter(|rows| rows.pitch == width && area >= MAX_LANES)
    {
        return at.tensor.elements(rows.offset, area);
    }
    let offsets = &mut [0; MAX_LANES][..width];
    for (row, to) in spare[..area].chunks_exact_mut(width).enumerate() {
        if let (Row::At(base), None) = (at.row(row), at.shared_axis) {
            let columns = at.columns.offsets.iter();
            at.tensor
                .gather(columns.map(|column| column.wrapping_add(base as i64)), to);
        } else {
            at.offsets(row, offsets);
            at.tensor.gather(offsets.iter().copied(), to);
        }
    }
    &spare[..area.next_multiple_of(MAX_LANES)]
}

/// Reads a table that fits two vectors, such as the values of 4-bit codes.
#[inline(always)]
fn look_up<S: Simd, T: Widen>(simd: S, table: &Strided, indices: &[u32], to: &mut [f32]) {
    let len = table.shape[0] as usize;
    let mut entries = [0.0; 2 * MAX_LANES];
    T::widen(simd, table.elements(0, len), &mut entries[..len]);
    let entries = [simd.load(&entries), simd.load(&entries[S::LANES..])];
    for (indices, to) in indices
        .chunks_exact(S::LANES)
        .zip(to.chunks_exact_mut(S::LANES))
    {
        let mut picked = [0.0; MAX_LANES];
        simd.store(&mut picked, simd.permute(entries, indices));
        for lane in 0..S::LANES {
            let in_range = u32::from(indices[lane] < len as u32).wrapping_neg();
            to[lane] = f32::from_bits(picked[lane].to_bits() & in_range);
        }
    }
}

/// Fills each row in the cheapest way that it allows. `try_windows` gets a row's offset and the
/// register from that row on.
#[inline(always)]
fn for_each_row<T: Pod, R: Pod>(
    at: &Positions,
    to: &mut [R],
    try_windows: impl Fn(usize, &mut [R]) -> bool,
    convert: impl Fn(&[T], &mut [R]),
) {
    let width = at.columns.len;
    let mut gathered = None;
    let mut previous = Row::Irregular;
    for number in 0..at.rows.len {
        let row = at.row(number);
        let start = number * width;
        let is_repeated = row != Row::Irregular && row == previous;
        previous = row;
        let (stored, columns) = if let Some(run) = at.run(row) {
            if run.columns.len() < width {
                to[start..][..width].fill(R::zeroed());
            }
            if run.columns.is_empty() {
                continue;
            }
            let stored = at.tensor.elements(run.offset, run.columns.len());
            (stored, run.columns)
        } else if is_repeated {
            to.copy_within(start - width..start, start);
            continue;
        } else if matches!(row, Row::At(base) if try_windows(base, &mut to[start..])) {
            continue;
        } else {
            let gathered = gathered.get_or_insert_with(Gathered::new);
            (gathered.read(at, number), 0..width)
        };
        convert(stored, &mut to[start..][columns]);
    }
}

/// A row whose elements are read one by one.
struct Gathered<T> {
    offsets: [i64; MAX_SIDE],
    elements: [T; MAX_SIDE],
}

impl<T: Pod> Gathered<T> {
    #[inline(always)]
    fn new() -> Self {
        Gathered {
            offsets: [0; MAX_SIDE],
            elements: [T::zeroed(); MAX_SIDE],
        }
    }

    #[inline(always)]
    fn read(&mut self, at: &Positions, row: usize) -> &[T] {
        let offsets = &mut self.offsets[..at.columns.len];
        at.offsets(row, offsets);
        let elements = &mut self.elements[..offsets.len()];
        at.tensor.gather(offsets.iter().copied(), elements);
        elements
    }
}

/// Reads a row such as `x[d ^ 1]` or `c[d / 2]`, if it has windows and they end within the tensor.
#[inline(always)]
fn pick_from_windows<S: Simd, T: Widen>(
    simd: S,
    at: &Positions,
    base: usize,
    to: &mut [f32],
) -> bool {
    let windows: &Windows = &at.columns.windows;
    if windows.vectors == 0 || !at.tensor.contains::<T>(base, windows.end) {
        return false;
    }
    let stored = at.tensor.elements::<T>(base, windows.end);
    let padded = at.columns.len.next_multiple_of(S::LANES);
    let vectors = to[..padded].chunks_exact_mut(S::LANES);
    let picks = windows.picks.chunks_exact(S::LANES);
    for ((to, picks), &start) in vectors.zip(picks).zip(&windows.starts) {
        let low = T::load(simd, &stored[start..]);
        let high = match windows.vectors {
            1 => low,
            _ => T::load(simd, &stored[start + S::LANES..]),
        };
        simd.store(to, simd.permute([low, high], picks));
    }
    true
}
