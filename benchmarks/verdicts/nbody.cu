__global__ void nbody(const float4* body, float* force, int n) {
  __shared__ float4 tile[64];
  int i = blockIdx.x * 64 + threadIdx.x;
  float4 me = body[min(i, n - 1)];
  // BUG spare threads leave before they load their part: float4 me = => if (i >= n) return; float4 me =
  float3 sum = {0, 0, 0};
  for (int start = 0; start < n; start += 64) {
    tile[threadIdx.x] = start + threadIdx.x < n ? body[start + threadIdx.x] : make_float4(0, 0, 0, 0);
    // BUG the padding has mass: make_float4(0, 0, 0, 0) => make_float4(0, 0, 0, 1)
    __syncthreads();
    for (int j = 0; j < 64; ++j) {
      float dx = tile[j].x - me.x, dy = tile[j].y - me.y, dz = tile[j].z - me.z;
      float inverse = rsqrtf(dx * dx + dy * dy + dz * dz + 0.01f);
      // BUG the softening is 1% too large: 0.01f => 0.0101f
      float pull = tile[j].w * inverse * inverse * inverse;
      sum.x += dx * pull, sum.y += dy * pull, sum.z += dz * pull;
    }
    __syncthreads();
  }
  if (i < n) force[3 * i] = sum.x, force[3 * i + 1] = sum.y, force[3 * i + 2] = sum.z;
}
