#define ITEMS 4

// The number of elements of A among the first k of the stable merge.
__device__ int co_rank(int k, const int* A, int m, const int* B, int n) {
    int lo = max(0, k - n);
    // BUG the search ignores the length of B: max(0, k - n) => 0
    int hi = min(k, m);
    while (lo < hi) {
        int mid = (lo + hi) / 2;
        if (A[mid] <= B[k - 1 - mid]) lo = mid + 1;
        // BUG the partition breaks ties the other way from the merge: <= => <
        else hi = mid;
    }
    return lo;
}

__global__ void merge_kernel(const int* A, const int* B, int* keys, int* origin, int m, int n) {
    int k = (blockIdx.x * blockDim.x + threadIdx.x) * ITEMS;
    if (k >= m + n) return;
    int i = co_rank(k, A, m, B, n);
    int j = k - i;
    int end = min(k + ITEMS, m + n);
    // BUG the last thread always writes a full run: min(k + ITEMS, m + n) => k + ITEMS
    for (; k < end; k++) {
        if (j >= n || (i < m && A[i] <= B[j])) {
            keys[k] = A[i];
            origin[k] = i++;
        } else {
            keys[k] = B[j];
            origin[k] = m + j++;
        }
    }
}
