//! Widens rows that lie anywhere in memory into a matrix, as they are or transposed.

use std::marker::PhantomData;

use super::convert::Widen;
use super::{Simd, prefetch};

/// Elements among which some rows lie. Unlike a slice, it lets others write between the rows.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a, T> {
    first: *const T,
    len: usize,
    borrow: PhantomData<&'a T>,
}

impl<'a, T> Source<'a, T> {
    /// # Safety
    /// For `'a` the elements lie in one allocation, and nobody writes a row that is read through it.
    #[inline(always)]
    pub unsafe fn from_raw(first: *const T, len: usize) -> Self {
        let borrow = PhantomData;
        Source { first, len, borrow }
    }

    #[inline(always)]
    pub fn new(elements: &'a [T]) -> Self {
        // SAFETY: they are borrowed.
        unsafe { Source::from_raw(elements.as_ptr(), elements.len()) }
    }

    /// It panics unless there are `width` elements from `start` on.
    #[inline(always)]
    fn row(self, start: usize, width: usize) -> *const T {
        assert!(start <= self.len && width <= self.len - start);
        self.first.wrapping_add(start)
    }
}

/// Where each row of a matrix begins.
///
/// # Safety
/// No row begins after [`Starts::furthest`].
pub(crate) unsafe trait Starts: Copy {
    fn count(self) -> usize;

    fn furthest(self) -> usize;

    /// Those of a vector's worth of rows, by their number from `first`.
    fn of_square<S: Simd>(self, first: usize) -> impl Fn(usize) -> usize;
}

/// Rows at a fixed distance from each other.
#[derive(Clone, Copy)]
pub(crate) struct Pitched {
    pub count: usize,
    pub pitch: usize,
}

// SAFETY: the last row is the furthest.
unsafe impl Starts for Pitched {
    #[inline(always)]
    fn count(self) -> usize {
        self.count
    }

    #[inline(always)]
    fn furthest(self) -> usize {
        (self.count - 1).saturating_mul(self.pitch)
    }

    #[inline(always)]
    fn of_square<S: Simd>(self, first: usize) -> impl Fn(usize) -> usize {
        move |number| first.wrapping_add(number).wrapping_mul(self.pitch)
    }
}

// SAFETY: it looks at all of them.
unsafe impl Starts for &[usize] {
    #[inline(always)]
    fn count(self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn furthest(self) -> usize {
        self.iter().fold(0, |furthest, &start| start.max(furthest))
    }

    #[inline(always)]
    fn of_square<S: Simd>(self, first: usize) -> impl Fn(usize) -> usize {
        let own = &self[first..][..S::LANES];
        move |number| own[number]
    }
}

/// Gives `to` the rows of `from` that begin at `starts`. They are a vector long at least. It
/// prefetches what lies `ahead` elements after each.
#[inline(always)]
pub(crate) fn widen<S: Simd, T: Widen>(
    simd: S,
    from: Source<T>,
    starts: &[usize],
    width: usize,
    ahead: usize,
    to: &mut [f32],
) {
    assert!(width >= S::LANES);
    let last = width - S::LANES;
    for (&start, to) in starts.iter().zip(to.chunks_exact_mut(width)) {
        let from = from.row(start, width);
        let mut column = 0;
        // The last vector overlaps the one before it.
        loop {
            prefetch(from.wrapping_add(column).wrapping_add(ahead).addr());
            // SAFETY: both rows have `width` elements, and the vector ends within them.
            unsafe { simd.write(to.as_mut_ptr().add(column), T::read(simd, from.add(column))) };
            if column == last {
                break;
            }
            column = last.min(column.wrapping_add(S::LANES));
        }
    }
}

/// Gives `to` a row for each of `width` columns, with an element of each row of `from`. Those begin at
/// `starts`. Both sides are a vector long at least.
#[inline(always)]
pub(crate) fn transpose<S: Simd, T: Widen>(
    simd: S,
    from: Source<T>,
    starts: impl Starts,
    width: usize,
    to: &mut [f32],
) {
    let height = starts.count();
    let furthest = starts.furthest();
    assert!(height.min(width) >= S::LANES && height * width <= to.len());
    from.row(furthest, width);
    // Squares at the edges overlap those before them.
    for row in (0..height).step_by(S::LANES) {
        let row = row.min(height - S::LANES);
        let start_of = starts.of_square::<S>(row);
        for column in (0..width).step_by(S::LANES) {
            let column = column.min(width - S::LANES);
            let source = from.first.wrapping_add(column);
            let target = to[column * height + row..].as_mut_ptr();
            simd.transpose(
                #[inline(always)]
                // SAFETY: each row has `width` elements, and the square ends within them.
                |number| unsafe { T::read(simd, source.add(start_of(number))) },
                #[inline(always)]
                // SAFETY: `to` has `width` rows of `height`, and the square ends within both.
                |number, x| unsafe { simd.write(target.add(number.unchecked_mul(height)), x) },
            );
        }
    }
}
