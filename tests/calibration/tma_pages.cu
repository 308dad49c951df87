// TMA through NVIDIA's own C++ wrappers: four lanes gather a page each into one swizzled tile.
#define CCCL_DISABLE_CTK_COMPATIBILITY_CHECK  // torch pins older headers than this nvcc.
#include <cuda.h>
#include <cuda/ptx>

namespace ptx = cuda::ptx;

extern "C" __global__ void tma_pages(const __grid_constant__ CUtensorMap pool, const int* table, unsigned short* rows, int* votes) {
    __shared__ alignas(1024) unsigned short tile[32][64];
    __shared__ uint64_t full;
    const int t = threadIdx.x;
    if (t == 0) {
        ptx::mbarrier_init(&full, 1);
        ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
        ptx::fence_proxy_async(ptx::space_shared);
    }
    __barrier_sync_count(1, 64);
    if (t == 0) ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &full, sizeof tile);
    if (t < 4) {
        const int corner[] = {0, 0, 1, table[t]};
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, tile[8 * t], &pool, corner, &full);
    }
    while (!ptx::mbarrier_try_wait_parity(&full, 0)) {}
    for (int row = 0; row < 32; ++row) rows[row * 64 + t] = tile[row][t ^ row % 8 * 8];

    votes[t] = __syncthreads_or(t == table[0] + 40);
    votes[64 + t] = __syncthreads_or(t == table[0] + 64);
    votes[128 + t] = __reduce_min_sync(0xffffffffu, table[t % 4] - t);
}
