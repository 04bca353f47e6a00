/* An application of the `demo` library. */
#include <demo.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(condition) \
  if (!(condition)) return fprintf(stderr, "line %d: %s\n", __LINE__, demo_error()), 1

static void* upload(const void* data, size_t bytes) {
  CUdeviceptr address = 0;
  if (bytes) cuMemAlloc(&address, bytes);
  if (data) cuMemcpyHtoD(address, data, bytes);
  return (void*)address;
}

int main(void) {
  enum { ROWS = 3, COLS = 1 << 20, M = 200, K = 4096 };
  CUcontext context;
  size_t bytes;
  MUST(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));

  float* host = calloc(ROWS * COLS, 4);
  int64_t found[ROWS];
  host[5] = host[COLS + 70000] = host[3 * COLS - 1] = 1;
  void *x = upload(host, ROWS * COLS * 4), *values = upload(0, 4 * ROWS), *indices = upload(0, 8 * ROWS);
  MUST(!demo_row_max_scratch(DEMO_ROW_MAX_T_F32, x, values, indices, ROWS, COLS, &bytes) && bytes);
  MUST(demo_row_max(DEMO_ROW_MAX_T_F32, x, values, indices, ROWS, COLS, 0, 0, 0));
  MUST(!demo_row_max(DEMO_ROW_MAX_T_F32, x, values, indices, ROWS, COLS, upload(0, bytes), bytes, 0));
  MUST(!cuMemcpyDtoH(found, (CUdeviceptr)indices, sizeof found));
  MUST(found[0] == 5 && found[1] == 70000 && found[2] == COLS - 1);

  uint16_t* halves = (uint16_t*)host;
  for (int i = 0; i < M * K; ++i) halves[i] = 0x3F80; /* 1 in bf16 */
  void *a = upload(halves, M * K * 2), *c = upload(0, M * M * 2);
  MUST(!demo_gemm_bf16_scratch(DEMO_GEMM_BF16_EPILOGUE_NONE, a, a, 0, c, M, K, M, &bytes));
  MUST(!demo_gemm_bf16(DEMO_GEMM_BF16_EPILOGUE_NONE, a, a, 0, c, M, K, M, upload(0, bytes), bytes, 0));
  MUST(!cuMemcpyDtoH(halves, (CUdeviceptr)c, M * M * 2));
  for (int i = 0; i < M * M; ++i) MUST(halves[i] == 0x4580); /* 4096 */

  /* With no scratch of the caller's, it allocates what the split of k needs. */
  MUST(!cuMemsetD16((CUdeviceptr)c, 0, M * M));
  MUST(!demo_gemm_bf16(DEMO_GEMM_BF16_EPILOGUE_NONE, a, a, 0, c, M, K, M, 0, 0, 0));
  MUST(!cuMemcpyDtoH(halves, (CUdeviceptr)c, M * M * 2));
  for (int i = 0; i < M * M; ++i) MUST(halves[i] == 0x4580);

  float small[] = {0, 1, 2, 3}, *y = upload(0, 16), *in = upload(small, 16);
  MUST(!demo_k(in, in + 2, y, 4, 2, 0, 0, 0) && !cuMemcpyDtoH(small, (CUdeviceptr)y, 16));
  MUST(small[0] == 2 && small[1] == 5 && small[2] == 6 && small[3] == 11);
  return 0;
}
