// Power spectrum of Hann-windowed frames by a direct DFT, with one block for each frame.
__global__ void power_spectrogram(const float* frames, float* power, int n) {
  extern __shared__ float smem[];
  float *windowed = smem, *cos_table = smem + n, *sin_table = smem + 2 * n;
  const int bins = n / 2 + 1;
  for (int i = threadIdx.x; i < n; i += blockDim.x) {
    float s, c;
    sincosf(6.283185307179586f * i / n, &s, &c);
    // BUG two pi has four digits: 6.283185307179586f => 6.283f
    cos_table[i] = c;
    sin_table[i] = s;
    windowed[i] = frames[(size_t)blockIdx.x * n + i] * (0.5f - 0.5f * c);
  }
  __syncthreads();
  // BUG the tables are read before they are filled: __syncthreads(); => ;
  for (int k = threadIdx.x; k < bins; k += blockDim.x) {
    float re = 0.f, im = 0.f;
    for (int t = 0; t < n; ++t) {
      const int phase = (k * t) % n;
      // BUG the length is taken for a power of two: % n => & (n - 1)
      re += windowed[t] * cos_table[phase];
      im -= windowed[t] * sin_table[phase];
    }
    power[(size_t)blockIdx.x * bins + k] = re * re + im * im;
  }
}
