__global__ void top_two(const float* score, int* chosen, float* weight, int tokens, int experts) {
  int t = blockIdx.x * blockDim.x + threadIdx.x;
  if (t >= tokens) return;
  float first = -INFINITY, second = -INFINITY;
  int first_at = 0, second_at = 0;
  for (int e = 0; e < experts; ++e) {
    float v = score[t * experts + e];
    if (v > first) {
      // BUG ties go to the last: v > first => v >= first
      second = first, second_at = first_at;
      // BUG the runner-up's index is stale: , second_at = first_at => 
      first = v, first_at = e;
    } else if (v > second) {
      second = v, second_at = e;
    }
  }
  float e = expf(second - first);
  chosen[2 * t] = first_at, chosen[2 * t + 1] = second_at;
  weight[2 * t] = 1.f / (1.f + e), weight[2 * t + 1] = e / (1.f + e);
}
