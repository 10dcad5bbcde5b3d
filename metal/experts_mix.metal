// y = residual + sum(weights * routed) + sigmoid(gate) * common, adding the experts in order.
//
// Thread (i, r) takes column i of row r.

const int count = routed_shape[1];
const int width = routed_shape[2];
const int column = int(thread_position_in_grid.x);
const int row = int(thread_position_in_grid.y);
if (column >= width) {
  return;
}

float sum = 0.0f;
for (int slot = row * count; slot < (row + 1) * count; slot++) {
  sum = fma(float(weights[slot]), float(routed[size_t(slot) * size_t(width) + column]), sum);
}
const size_t index = size_t(row) * size_t(width) + column;
sum = fma(logistic(float(gate[row])), float(common[index]), sum);
put(y, index, float(residual[index]) + sum, options[0] != 0);
