// Adds Gumbel noise to the logits of the tokens that can win, as picking.py defines it.
//
// Thread (i, r) takes candidate i of row r. `halves` holds the two halves of each row's key.

const uint count = uint(logits_shape[1]);
const uint i = thread_position_in_grid.x;
const uint row = thread_position_in_grid.y;
if (i >= count) {
  return;
}

const size_t at = size_t(row) * size_t(count) + size_t(i);
const float logit = logits[at];
const float gap = precise::divide(logit - peaks[row], temp[0]);
// The noise spans less than 26, so a token further than that below the best cannot win.
if (logit < floors[row] || gap < -26.0f) {
  scores[at] = -INFINITY;
  return;
}

uint mixed = ids[at] ^ halves[2 * row];
UNROLL
for (int turn = 0; turn < 2; turn++) {
  mixed = turn == 0 ? mixed : mixed + halves[2 * row + 1];
  mixed = (mixed ^ (mixed >> 16)) * 0x7FEB352Du;
  mixed = (mixed ^ (mixed >> 15)) * 0x846CA68Bu;
  mixed = mixed ^ (mixed >> 16);
}
// 2^-31, and the last float below 1.
const float draw = min((float(mixed >> 1) + 0.5f) * 4.656612873e-10f, 0.99999994f);
scores[at] = gap - precise::log(-log1p(-draw));
