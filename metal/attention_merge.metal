// Merges each query's chunks in order of position, and applies the output gate.
//
// Thread (i, h, r) takes dimension i of head h in row r. It reads only the chunks that hold a key
// which its row can see, so the chunks that later rows add change nothing. The lanes of a SIMD
// group share the search for the best score.

const int heads = sizes[0];
const int dim = sizes[2];
const int query_pitch = sizes[3];
const int window = span[1];
const int first_chunk = span[2];
const int chunks = span[3];
const int i = int(thread_position_in_grid.x);
const int head = int(thread_position_in_grid.y);
const int row = int(thread_position_in_grid.z);

const int position = span[0] + row;
const int first = (window == 0 ? 0 : max(position + 1 - window, 0)) / CHUNK - first_chunk;
const int last = position / CHUNK - first_chunk;
const int pitch = dim + 2;
const size_t slot = size_t(row * heads + head);
const auto own = partials + slot * size_t(chunks) * size_t(pitch);

float peak = -FLT_MAX;
for (int chunk = first + i % 32; chunk <= last; chunk += 32) {
  peak = max(peak, own[chunk * pitch + dim]);
}
peak = max_over_lanes(peak);
if (i >= dim) {
  return;
}

float sum = 0.0f;
float total = 0.0f;
UNROLL_BY_4
for (int chunk = first; chunk <= last; chunk++) {
  const float weight = precise::exp(own[chunk * pitch + dim] - peak);
  sum = fma(weight, own[chunk * pitch + i], sum);
  total = fma(weight, own[chunk * pitch + dim + 1], total);
}

// Sums of quantized values are spread. Their heads fill whole SIMD groups, so no lane has left.
float value = spread(sum / total, i);
if (query_pitch > dim) {
  const size_t gate = size_t(row) * size_t(qkv_shape[1]) + size_t(head * query_pitch + dim + i);
  value = value * logistic(float(qkv[gate]));
}
put(y, slot * size_t(dim) + size_t(i), value, sizes[5] != 0);
