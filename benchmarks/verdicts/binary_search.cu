__global__ void lower_bound(const int* table, const int* query, int* place, int m, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  int low = 0, high = m, q = query[i];
  // BUG a query past the end gets the last place: high = m => high = m - 1
  while (low < high) {
    int middle = (low + high) / 2;
    if (table[middle] < q) low = middle + 1;
    // BUG the upper bound: < q => <= q
    // BUG it compares by a difference that overflows: table[middle] < q => int(unsigned(table[middle]) - unsigned(q)) < 0
    else high = middle;
  }
  place[i] = low;
}
