__global__ void rope(float* x, const int* position, int heads, int h) {
  float* token = x + (size_t)blockIdx.x * heads * 2 * h;
  for (int i = threadIdx.x; i < heads * h; i += blockDim.x) {
    // BUG only the first turn runs: i += blockDim.x => i += heads * h
    float* head = token + i / h * 2 * h;
    int k = i % h;
    float angle = position[blockIdx.x] * powf(10000.f, -(float)k / h), s, c;
    // BUG the token's index stands for its position: position[blockIdx.x] => blockIdx.x
    sincosf(angle, &s, &c);
    float first = head[k], second = head[k + h];
    head[k] = first * c - second * s;
    head[k + h] = second * c + first * s;
    // BUG the new value is read: first * s => head[k] * s
  }
}
