//! Warm runs allocate nothing. The count covers every thread, so this is the process's only test.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use attnc_compiler::{Compiler, Target};
use attnc_runtime::cuda::cudarc::driver::DevicePtr;
use attnc_runtime::{DType, Options, cpu, cuda, raw};
use attnc_standin::Standin;
use attnc_testbench::{Arguments, Lengths};
use attnc_tests::spare;
use attnc_tests::step::{self, OnHost};

const TRAINING: &str = "
    program forward(in q: bf16[2, 4, 150, 32], in k: bf16[2, 2, 150, 32], in v: bf16[2, 2, 150, 32],
                    in slopes: f32[4], in len: i32[2], out o: bf16[2, 4, 150, 32]) {
        o = attention(q, k, v, kv_len = len, mask = causal, score = |s, b, h, i, j| s + slopes[h] * (j - i));
    }
    program backward = grad(forward, of = [o], wrt = [q, k, v, slopes]);";

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

// SAFETY: the system's allocator does all of the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller makes the same promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller makes the same promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The allocations of the runs after the first.
fn warm_allocations(mut run: impl FnMut()) -> usize {
    run();
    let before = ALLOCATIONS.load(Relaxed);
    (0..20).for_each(|_| run());
    ALLOCATIONS.load(Relaxed) - before
}

#[test]
fn warm_runs_allocate_nothing() {
    let pool = cpu::Pool::new(2).unwrap();
    let driver = Standin::load();
    driver.set("capability", 90);
    driver.set("execute", 0);
    let program = step::compile(&[Target::Sm90a]).program;
    let options = Options::new();
    let stream = cuda::stream(0).unwrap();
    for queries in [1, 100] {
        let mut host = OnHost::random(0, &[2000, 100], queries, 2000);
        let mut plan = cpu::Plan::new(&program, &pool, &options).unwrap();
        assert_eq!(warm_allocations(|| plan.run(&mut host.args()).unwrap()), 0);

        // Layers that share a plan take turns, with other addresses and scalars.
        let mut layers = [1, 2].map(|seed| OnHost::random(seed, &[9], queries, 9).upload(&stream));
        let mut plan = cuda::Plan::new(&program, &stream, &options).unwrap();
        let run = || (layers.iter_mut()).for_each(|l| plan.run(&mut l.args(&stream)).unwrap());
        assert_eq!(warm_allocations(run), 0);
        let args = &mut layers[0].args(&stream);
        let mut graph = plan.capture(&mut *args).unwrap();
        assert_eq!(warm_allocations(|| graph.replay(&mut *args).unwrap()), 0);
    }

    let module = Compiler::new()
        .compile_str("training.attn", TRAINING)
        .unwrap();
    let raw = attnc_testbench::raw(module.source(), "backward").unwrap();
    let mut arguments = Arguments::random(&raw, Vec::new(), 0, Lengths::Ragged).unwrap();
    let module = attnc_runtime::Module::load(module.ptx().to_owned()).unwrap();
    let mut plan = cpu::Plan::new(&module.program("backward").unwrap(), &pool, &options).unwrap();
    let binding = warm_allocations(|| arguments.bind().for_each(drop));
    assert_eq!(
        warm_allocations(|| plan.run(arguments.bind()).unwrap()),
        binding
    );

    let program = attnc_runtime::Module::load(spare::module()).unwrap();
    let program = program.program("main").unwrap();
    let mut host = [[0f32; 64]; 2];
    let on_host = host.each_mut().map(|data| data.as_mut_ptr() as u64);
    let memory = stream.alloc_zeros::<u8>(4096).unwrap();
    let (start, _) = memory.device_ptr(&stream);
    // The scratch is smaller than the run would like.
    let launch = raw::Launch::new().scratch(start + 512, 3000);
    for (plan, addresses) in [
        (raw::Plan::cpu(&program, &pool, &options), on_host),
        (raw::Plan::cuda(&program, 0, &options), [start, start + 256]),
    ] {
        let mut plan = plan.unwrap();
        let args = addresses.map(|address| raw::Arg::tensor(DType::F32, address, &[64], None));
        // SAFETY: the memory outlives the runs.
        let run = || unsafe { plan.run(args, launch) }.unwrap();
        assert_eq!(warm_allocations(run), 0);
    }
}
