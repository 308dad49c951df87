//! Measures what bounds attention on this processor, and prints it as JSON.
//!
//! `cargo run --release -p attnc-tests --example cpu_limits -- THREADS`
#![allow(unsafe_code)]

use std::hint::black_box;
use std::time::Instant;
use std::{env, thread};

/// More than the caches hold.
const BYTES: usize = 1 << 29;
const STEPS: usize = 1 << 22;
const ROUNDS: usize = 20;

/// Twelve vectors of independent sums hide the latency. It gives the operations that it did.
#[inline(always)]
fn multiply_add<const LANES: usize>() -> f64 {
    let (factor, term) = black_box((0.5f32, 1.0));
    let mut sums = black_box([[0f32; LANES]; 12]);
    for _ in 0..STEPS {
        for sum in sums.as_flattened_mut() {
            *sum = sum.mul_add(factor, term);
        }
    }
    (2 * STEPS * black_box(sums).as_flattened().len()) as f64
}

/// It reads from `STREAMS` places in turn, and gives the bytes read.
#[inline(always)]
fn read<const STREAMS: usize>(words: &[u64]) -> f64 {
    const BLOCK: usize = 64;
    let blocks = words.as_chunks::<BLOCK>().0;
    let length = blocks.len() / STREAMS;
    let mut all = [0; BLOCK];
    for at in 0..length {
        for stream in 0..STREAMS {
            for (own, word) in all.iter_mut().zip(&blocks[stream * length + at]) {
                *own ^= word;
            }
        }
    }
    black_box(all);
    size_of_val(&blocks[..STREAMS * length]) as f64
}

type Kernel = fn(&[u64]) -> f64;

/// The arithmetic and two ways to read, with the widest vectors that the processor has.
fn kernels() -> (&'static str, [Kernel; 3]) {
    #[cfg(target_arch = "x86_64")]
    {
        macro_rules! with {
            ($features:literal, $work:expr) => {{
                #[target_feature(enable = $features)]
                fn enabled(words: &[u64]) -> f64 {
                    $work(words)
                }
                // SAFETY: it is chosen only once the instructions are detected.
                |words: &[u64]| unsafe { enabled(words) }
            }};
        }
        if is_x86_feature_detected!("avx512f") {
            let arithmetic = with!("avx512f", |_| multiply_add::<16>());
            let reads: [Kernel; 2] = [with!("avx512f", read::<1>), with!("avx512f", read::<4>)];
            return ("avx512", [arithmetic, reads[0], reads[1]]);
        }
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            let arithmetic = with!("avx2,fma", |_| multiply_add::<8>());
            let reads: [Kernel; 2] = [with!("avx2,fma", read::<1>), with!("avx2,fma", read::<4>)];
            return ("avx2", [arithmetic, reads[0], reads[1]]);
        }
    }
    ("baseline", [|_| multiply_add::<8>(), read::<1>, read::<4>])
}

/// The best rate of all threads together, in billions a second.
fn rate(kernel: Kernel, words: &[u64], threads: usize) -> f64 {
    let round = |_| {
        let start = Instant::now();
        let done: f64 = thread::scope(|scope| {
            let shares = words.chunks(words.len().div_ceil(threads));
            let running: Vec<_> = shares.map(|own| scope.spawn(move || kernel(own))).collect();
            running.into_iter().map(|own| own.join().unwrap()).sum()
        });
        done / start.elapsed().as_secs_f64() / 1e9
    };
    (0..ROUNDS).map(round).fold(0.0, f64::max)
}

fn main() {
    let Some(threads @ 1..) = env::args().nth(1).and_then(|text| text.parse().ok()) else {
        eprintln!("give the number of threads");
        std::process::exit(2);
    };
    let words: Vec<u64> = (0..BYTES as u64 / 8).collect();
    let (vectors, kernels) = kernels();
    let [gflops, one_stream, four_streams] = kernels.map(|kernel| rate(kernel, &words, threads));
    // Which is faster depends on the processor.
    let gbytes = one_stream.max(four_streams);
    println!(r#"{{"vectors": "{vectors}", "gflops": {gflops:.1}, "gbytes": {gbytes:.1}}}"#);
}
