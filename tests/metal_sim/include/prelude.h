// Stands in for <metal_stdlib> and MLX's preamble. No standard headers: they are slow to
// compile, and a kernel must not be able to reach them.
#include "language.h"
#include "vectors.h"
#include "math.h"
#include "simd.h"
#include "matrices.h"
#include "atomics.h"
#include "mlx_preamble.h"

#pragma GCC poison double
