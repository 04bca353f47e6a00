#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
namespace cg = cooperative_groups;

// KL(target || softmax(logits)) for each row. Targets may hold exact zeros.
__global__ void kl_divergence(const float* logits, const float* target, float* loss, int rows, int classes) {
    auto warp = cg::tiled_partition<32>(cg::this_thread_block());
    int row = blockIdx.x * warp.meta_group_size() + warp.meta_group_rank();
    if (row >= rows) return;
    const float* z = logits + (size_t)row * classes;
    const float* p = target + (size_t)row * classes;

    float top = -INFINITY;
    // BUG the maximum starts at zero, so very negative rows underflow: -INFINITY => 0.0f
    for (int i = warp.thread_rank(); i < classes; i += warp.size()) top = fmaxf(top, z[i]);
    top = cg::reduce(warp, top, cg::greater<float>());
    // BUG each lane keeps its own maximum: cg::reduce(warp, top, cg::greater<float>()) => top

    float sum = 0.0f;
    for (int i = warp.thread_rank(); i < classes; i += warp.size()) sum += expf(z[i] - top);
    float log_sum = logf(cg::reduce(warp, sum, cg::plus<float>()));

    float kl = 0.0f;
    for (int i = warp.thread_rank(); i < classes; i += warp.size()) {
        if (p[i] > 0.0f) kl += p[i] * (logf(p[i]) - (z[i] - top - log_sum));
        // BUG a zero target gives zero times infinity: p[i] > 0.0f => p[i] >= 0.0f
    }
    kl = cg::reduce(warp, kl, cg::plus<float>());
    if (warp.thread_rank() == 0) loss[row] = kl;
}
