// Attends within chunks of 256 keys. Chunks are cut by absolute position, so a query meets its
// keys in the same order in any pass.
//
// Threadgroup (t, h, c), of 256 threads, takes chunk c of KV head h for four queries, which are
// the components of a float4 and share each read of a key or value. Queries are numbered through
// the heads that use h, then through the rows. Lanes work in teams of 8 that read side by side.
//
// Each query gets DIM weighted sums, then its best score, then the sum of its weights.

const int start = span[0];
const int window = span[1];
const int first_chunk = span[2];
const int chunks = span[3];
const int heads = queries_shape[1];
const int sharing = heads / keys_shape[0];
const int query_count = queries_shape[0] * sharing;
const int first_query = 4 * int(threadgroup_position_in_grid.x);
const int kv_head = int(threadgroup_position_in_grid.y);
const int chunk = int(threadgroup_position_in_grid.z);
const int worker = int(thread_index_in_threadgroup);
const int simd = worker / 32;
const int team = worker % 32 / 8;
const int member = worker % 8;

int positions[4];
size_t slots[4];
UNROLL
for (int q = 0; q < 4; q++) {
  const int query = min(first_query + q, query_count - 1);
  positions[q] = start + query / sharing;
  slots[q] = size_t(query / sharing * heads + kv_head * sharing + query % sharing);
}

// Entries past the last query's position are stale, and are never read.
const int first_key = (first_chunk + chunk) * CHUNK;
const int key_count = min(positions[3] + 1 - first_key, int(CHUNK));
const size_t origin = (size_t(kv_head) * size_t(keys_shape[1]) + size_t(first_key)) * PITCH;

threadgroup float4 staged[4][DIM / 4];
threadgroup float4 scores[CHUNK];
threadgroup float4 peaks[CHUNK / 32];
threadgroup float4 totals[CHUNK / 32];

for (int i = worker; i < DIM; i += CHUNK) {
  staged[i % 4][i / 4] = float4(queries[slots[0] * DIM + i], queries[slots[1] * DIM + i],
                                queries[slots[2] * DIM + i], queries[slots[3] * DIM + i]);
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// Scores: a team to a key.
for (int first = 4 * simd; first < key_count; first += CHUNK / 8) {
  const auto key = keys + origin + min(first + team, key_count - 1) * PITCH;
  float4 dots = float4(0.0f);
  UNROLL_BY_4
  for (int four = member; four < DIM / 4; four += 8) {
    const float4 part = stored_four(key, 4 * four, DIM, BITS);
    UNROLL
    for (int i = 0; i < 4; i++) {
      dots = fma(float4(staged[i][four]), float4(part[i]), dots);
    }
  }
  dots = sum_over_lanes<1, 8>(dots);
  if (member == 0) {
    scores[first + team] = dots * float4(scale[0]);
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// Softmax: a thread to a key. A key that a query cannot see gets a weight of exactly 0.
float4 score = float4(-FLT_MAX);
if (worker < key_count) {
  score = float4(scores[worker]);
}
bool seen[4];
UNROLL
for (int q = 0; q < 4; q++) {
  const int age = positions[q] - (first_key + worker);
  seen[q] = age >= 0 && (window == 0 || age < window);
  score[q] = seen[q] ? float(score[q]) : -FLT_MAX;
}
float4 peak = max_over_lanes(score);
if (worker % 32 == 0) {
  peaks[simd] = peak;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

UNROLL
for (int i = 0; i < CHUNK / 32; i++) {
  peak = max(peak, float4(peaks[i]));
}
float4 share = float4(0.0f);
UNROLL
for (int q = 0; q < 4; q++) {
  share[q] = seen[q] ? precise::exp(score[q] - peak[q]) : 0.0f;
}
scores[worker] = share;
share = sum_over_lanes<1, 32>(share);
if (worker % 32 == 0) {
  totals[simd] = share;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

size_t targets[4];
UNROLL
for (int q = 0; q < 4; q++) {
  targets[q] = (slots[q] * size_t(chunks) + size_t(chunk)) * (DIM + 2);
}

// Values: a SIMD group to 32 dimensions, and each of its teams to every fourth key.
const int past_count = min(positions[0] + 1 - first_key, key_count);
for (int first = 32 * simd; first < DIM; first += CHUNK) {
  const int own = min(first + 4 * member, DIM - 4);
  float4 sums[4] = {float4(0.0f), float4(0.0f), float4(0.0f), float4(0.0f)};
  int key = team;
  UNROLL_BY_4
  for (; key < past_count; key += 4) {
    const float4 part = stored_four(values + origin + key * PITCH, own, DIM, BITS);
    const float4 weights = float4(scores[key]);
    UNROLL
    for (int i = 0; i < 4; i++) {
      sums[i] = fma(weights, float4(part[i]), sums[i]);
    }
  }
  // A query skips the keys of later rows. Their weight is 0, but 0 times an overflow is NaN.
  for (; key < key_count; key += 4) {
    const float4 part = stored_four(values + origin + key * PITCH, own, DIM, BITS);
    const float4 weights = float4(scores[key]);
    UNROLL
    for (int q = 0; q < 4; q++) {
      if (first_key + key <= positions[q]) {
        UNROLL
        for (int i = 0; i < 4; i++) {
          sums[i][q] = fma(weights[q], part[i], sums[i][q]);
        }
      }
    }
  }
  UNROLL
  for (int i = 0; i < 4; i++) {
    const float4 sum = sum_over_lanes<8, 32>(sums[i]);
    UNROLL
    for (int q = 0; q < 4; q++) {
      if (team == 0 && first + 4 * member < DIM && first_query + q < query_count) {
        partials[targets[q] + own + i] = sum[q];
      }
    }
  }
}

if (worker == 0) {
  float4 total = float4(0.0f);
  UNROLL
  for (int i = 0; i < CHUNK / 32; i++) {
    total = total + float4(totals[i]);
  }
  UNROLL
  for (int q = 0; q < 4; q++) {
    if (first_query + q < query_count) {
      partials[targets[q] + DIM] = peak[q];
      partials[targets[q] + DIM + 1] = total[q];
    }
  }
}
