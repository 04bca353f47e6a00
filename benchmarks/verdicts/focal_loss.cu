// Sigmoid focal loss for each anchor and class. A label equal to the number of classes is the background.
__global__ void focal_loss(const float* logits, const int* labels, float* loss, int anchors, int classes, float gamma,
                           float alpha) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < anchors * classes; i += blockDim.x * gridDim.x) {
    const bool positive = labels[i / classes] == i % classes;
    const float z = positive ? logits[i] : -logits[i];
    const float miss = 1.f / (1.f + expf(z));
    const float log_pt = fminf(z, 0.f) - log1pf(expf(-fabsf(z)));
    // BUG the logarithm is taken of a rounded probability: fminf(z, 0.f) - log1pf(expf(-fabsf(z))) => logf(fmaxf(1.f - miss, 1e-38f))
    const float weight = positive ? alpha : 1.f - alpha;
    // BUG negatives lose their weight: 1.f - alpha => 1.f
    loss[i] = -weight * powf(miss, gamma) * log_pt;
    // BUG gamma is assumed to be two: powf(miss, gamma) => miss * miss
  }
}
