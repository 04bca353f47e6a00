__device__ float2 slope(float theta, float omega, float t, float damping) {
  return make_float2(omega, -damping * omega - sinf(theta) + 0.5f * cosf(t));
}

// Advances an ensemble of driven, damped pendulums from time zero by classical Runge-Kutta steps.
__global__ void pendulum_rk4(float* theta, float* omega, int n, int steps, float dt, float damping) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float x = theta[i], v = omega[i];
  const float h = 0.5f * dt, sixth = dt / 6.f;
  // BUG a sixth has four digits: dt / 6.f => dt * 0.1667f
  for (int s = 0; s < steps; ++s) {
    const float t = s * dt;
    const float2 k1 = slope(x, v, t, damping);
    const float2 k2 = slope(x + h * k1.x, v + h * k1.y, t + h, damping);
    const float2 k3 = slope(x + h * k2.x, v + h * k2.y, t + h, damping);
    // BUG the third stage starts from the first: v + h * k2.y => v + h * k1.y
    const float2 k4 = slope(x + dt * k3.x, v + dt * k3.y, t + dt, damping);
    // BUG the last stage is taken at the midpoint's time: t + dt => t + h
    x += sixth * (k1.x + 2.f * (k2.x + k3.x) + k4.x);
    v += sixth * (k1.y + 2.f * (k2.y + k3.y) + k4.y);
  }
  theta[i] = x;
  omega[i] = v;
}
