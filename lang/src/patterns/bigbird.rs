//! BigBird's layout: a band, global rows and columns, and seeded random columns.

use std::collections::BinaryHeap;

use super::{Built, band, build, single};

pub fn bigbird(n: u32, width: u32, global: u32, random: u32, seed: u64) -> Built {
    build(n, n, |row, runs| {
        if row < global {
            return runs.push(0..n);
        }
        let near = band(row, width);
        let state = (seed << 40).wrapping_add(u64::from(row) << 20);
        // The lowest hashes so far; a column must be below `bar` to join them.
        let (mut lowest, mut bar) = (BinaryHeap::new(), u64::MAX);
        for unused in [global..near.start, near.end..n]
            .into_iter()
            .filter(|_| random > 0)
        {
            for column in unused {
                let hash = mix(state.wrapping_add(column.into()));
                if hash <= bar {
                    bar = admit(&mut lowest, (hash, column), random as usize);
                }
            }
        }
        runs.extend([0..global, near]);
        runs.extend(lowest.into_iter().map(|(_, column)| single(column)));
    })
}

/// Keeps the `wanted` lowest, and gives the hash that the next one must not exceed.
#[cold]
fn admit(lowest: &mut BinaryHeap<(u64, u32)>, candidate: (u64, u32), wanted: usize) -> u64 {
    lowest.push(candidate);
    if lowest.len() > wanted {
        lowest.pop();
    }
    let highest = lowest.peek().filter(|_| lowest.len() == wanted);
    highest.map_or(u64::MAX, |&(hash, _)| hash)
}

/// SplitMix64's next output from `state`.
fn mix(state: u64) -> u64 {
    let z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}
