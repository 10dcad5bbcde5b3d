// The gated norm after the recurrence: rms_norm(answers) * gain * silu(z).
//
// SIMD group (0, h, r) takes value head h of row r, and its lanes stride over the head.

const int heads = answers_shape[1];
const int dim = answers_shape[2];
const int width = x_shape[1];
const int lane = int(thread_position_in_grid.x);
const int head = int(thread_position_in_grid.y);
const int row = int(thread_position_in_grid.z);

const size_t origin = size_t(row * heads + head) * size_t(dim);
const auto z = x + size_t(row) * size_t(width) + (width - 2 * heads - (heads - head) * dim);
const float shrink = inverse_rms(answers + origin, dim, eps[0], lane);
for (int i = lane; i < dim; i += 32) {
  y[origin + i] = T(answers[origin + i] * shrink * float(gain[i]) * swish(float(z[i])));
}
