//! Correct kernels in which threads work together.

use crate::kernel::Kernel;

#[test]
fn a_shuffle_needs_its_value_only_in_the_lanes_that_it_reads() {
    let body = "setp.eq.u32 %p0, %lane, 0;
        @%p0 add.u32 %r0, %warp, 7;
        shfl.sync.idx.b32 %r1, %r0, 0, 31, -1;
        st.global.u32 [%mine], %r1;";
    Kernel::new(64, body).gives(|t| 7 + t / 32);
}

#[test]
fn half_warps_reduce_side_by_side() {
    let body = "setp.lt.u32 %p0, %lane, 16;
        selp.b32 %r0, 0xffff, 0xffff0000, %p0;
        redux.sync.add.u32 %r1, %lane, %r0;
        st.global.u32 [%mine], %r1;";
    Kernel::new(32, body).gives(|t| if t < 16 { 120 } else { 376 });
}

#[test]
fn lanes_meet_again_after_a_branch_to_the_end_of_the_text() {
    let body = "mov.u32 %r0, 1;
        setp.lt.u32 %p0, %lane, 5;
        @%p0 bra far;
    back:
        redux.sync.add.u32 %r1, %r0, -1;
        st.global.u32 [%mine], %r1;
        ret;
    far:
        mov.u32 %r0, 100;
        bra back;";
    Kernel::new(32, body).gives(|_| 527);
}

#[test]
fn barriers_reduce_over_their_own_threads() {
    let body = "shr.u32 %r0, %t, 6;
        add.u32 %r0, %r0, 1;
        setp.eq.u32 %p0, %t, 70;
        barrier.red.or.pred %p1, %r0, 64, %p0;
        bar.red.popc.u32 %r1, 0, !%p0;
        selp.u32 %r2, %r1, 0, %p1;
        st.global.u32 [%mine], %r2;";
    Kernel::new(128, body).gives(|t| if t < 64 { 0 } else { 127 });
}

#[test]
fn a_barrier_does_not_wait_for_threads_that_have_exited() {
    let body = "st.global.u32 [%mine], %t;
        setp.ge.u32 %p0, %t, 40;
        @%p0 ret;
        st.shared.u32 [%own], %t;
        bar.sync 0;
        ld.shared.u32 %r0, [%smem+156];
        st.global.u32 [%mine], %r0;";
    Kernel::new(100, body).gives(|t| if t < 40 { 39 } else { t });
}

#[test]
fn a_transposed_store_undoes_a_transposed_load() {
    let body = "st.shared.u32 [%own], %t;
        bar.warp.sync -1;
        mad.lo.u32 %r0, %lane, 16, %smem;
        ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%r1}, [%r0];
        stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%r0+128], {%r1};
        bar.warp.sync -1;
        ld.shared.u32 %r2, [%own+128];
        mad.lo.u32 %r2, %r1, 256, %r2;
        st.global.u32 [%mine], %r2;";
    // Odd halves are zero; an even column `c` holds `4 * row + c / 2`.
    let transposed = |t: u32| {
        if t / 4 % 2 == 1 {
            0
        } else {
            (t % 4 * 8 + t / 8) * 0x10001 + 0x40000
        }
    };
    Kernel::new(32, body).gives(|t| transposed(t) * 256 + t);
}

#[test]
fn tf32_products_ignore_the_low_bits() {
    let body = "mov.b32 %r0, 0x3f801fff;
        mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%r1, %r2, %r3, %r4}, {%r0, %r0, %r0, %r0}, {%r0, %r0}, {0f3F800000, 0f00000000, 0f00000000, 0f00000000};
        st.global.u32 [%mine], %r1;";
    Kernel::new(32, body).gives(|_| 9f32.to_bits());
}

#[test]
fn a_copy_fills_what_it_does_not_read_with_zeros() {
    let body = "mad.wide.u32 %d0, %t, 16, %in;
        mad.lo.u32 %r0, %t, 16, %smem;
        setp.ge.u32 %p0, %t, 16;
        @%p0 mov.u64 %d0, 3;
        selp.u32 %r1, 0, 4, %p0;
        cp.async.cg.shared.global.L2::128B [%r0], [%d0], 16, %r1;
        cp.async.ca.shared.global [%r0+512], [%d0], 8, %p0;
        cp.async.wait_all;
        ld.shared.v2.u32 {%r2, %r3}, [%r0];
        ld.shared.u32 %r4, [%r0+516];
        add.u32 %r2, %r2, %r3;
        add.u32 %r2, %r2, %r4;
        st.global.u32 [%mine], %r2;";
    Kernel::new(32, body).gives(|t| if t < 16 { 8 * t + 1 } else { 0 });
}

#[test]
fn atomics_hand_out_tickets_in_the_order_of_blocks() {
    let body = "mov.u32 %r0, %ctaid.x;
        mad.wide.u32 %d0, %r0, 4, %out;
        atom.global.add.u32 %r1, [%in], 1;
        st.global.u32 [%d0], %r1;";
    let kernel = Kernel {
        blocks: 200,
        ..Kernel::new(1, body)
    };
    assert_eq!(kernel.words()[..200], (0..200).collect::<Vec<_>>());
}
