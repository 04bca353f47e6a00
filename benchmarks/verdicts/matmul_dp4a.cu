__global__ void matmul(const signed char* a, const signed char* b, int* c, int n, int k) {
  int col = blockIdx.x * 32 + threadIdx.x;
  if (col >= n) return;
  const int *u = (const int*)(a + blockIdx.y * k), *v = (const int*)(b + col * k);
  int sum = 0;
  for (int i = 0; i < k / 4; ++i) sum = __dp4a(u[i], v[i], sum);
  // BUG the bytes are unsigned: __dp4a(u[i], v[i], sum) => __dp4a((unsigned)u[i], (unsigned)v[i], (unsigned)sum)
  c[blockIdx.y * n + col] = sum;
  // BUG the result is cut to 16 bits: = sum => = (short)sum
}
