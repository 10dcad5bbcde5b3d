// The primitives with matmuls in them. MLX spends about as long on a primitive as a small model's
// matmul takes, so half a layer can be one.
#pragma once

#include <array>

#include "attention.h"
#include "matmul.h"
#include "primitive.h"

namespace mtp {

// A packed matrix, as Python holds it: its data, [outputs, inputs, bits, group size], the type of
// its scales, and its bias.
using Tiles = std::tuple<mx::array, std::array<int, 4>, mx::Dtype, OptionalArray>;

inline Layout layout_of(const Tiles& tiles) {
  const auto& [data, format, dtype, bias] = tiles;
  return {format[1], format[2], format[3], type_of(dtype)};
}

// A matmul whose weights, bias and gain are among a primitive's operands.
struct Product {
  Matmul op;
  size_t first_operand;

  Product(const Tiles& tiles, const OptionalNorm& norm, bool swiglu, int rows, Arrays& operands)
      : op{layout_of(tiles), std::get<1>(tiles)[0], swiglu, rows, rows},
        first_operand(operands.size()) {
    const auto& [data, format, dtype, bias] = tiles;
    op.expert_count = data.shape(0);
    op.norm.eps = eps_of(norm);
    operands.insert(operands.end(), {data, or_empty(bias), gain_of(norm)});
  }

  Matmul bound(const Arrays& in, Tensor x, Tensor residual, Tensor out) const {
    Matmul ready = op;
    ready.weights = in[first_operand].data<char>();
    ready.bias = tensor(in[first_operand + 1]);
    ready.norm.gain = tensor(in[first_operand + 2]);
    ready.x = x;
    ready.residual = residual;
    ready.out = out;
    return ready;
  }
};

// Memory for what the steps of one job hand to each other.
inline char* between_steps(size_t floats) {
  static thread_local Scratch<char> scratch;
  return scratch.reserve(floats * sizeof(float));
}

inline mx::array matmul(const mx::array& x, const Tiles& tiles, const OptionalNorm& norm,
                        bool swiglu, const OptionalArray& residual, const OptionalArray& experts,
                        mx::Dtype dtype) {
  const int width = layout_of(tiles).inputs;
  require(x.size() > 0 && x.shape(-1) == width, "matmul: x does not fit the matrix");
  Arrays operands{x, or_empty(residual), or_empty(experts)};
  Product product(tiles, norm, swiglu, x.size() / width, operands);
  if (experts) product.op.output_rows = experts->size();
  mx::Shape shape = experts ? experts->shape() : mx::Shape{x.shape(0)};
  shape.push_back(product.op.width());
  require(!residual || residual->shape() == shape, "matmul: the residual has the wrong shape");
  return launch("Matmul", shape, dtype, std::move(operands),
                [=](const Arrays& in, Arrays& out) -> Job {
                  allocate(out[0]);
                  Matmul op = product.bound(in, tensor(in[0]), tensor(in[1]), tensor(out[0]));
                  op.experts = reinterpret_cast<const uint32_t*>(tensor(in[2]).data);
                  return [op] { op.run(*pool); };
                });
}

inline mx::array mlp(const mx::array& x, const OptionalNorm& norm, const Tiles& gate_up,
                     const Tiles& down) {
  Arrays operands{x};
  const Product first(gate_up, norm, true, x.shape(0), operands);
  const Product second(down, {}, false, x.shape(0), operands);
  require(x.size() > 0 && x.ndim() == 2 && x.shape(1) == first.op.layout.inputs &&
              first.op.width() == second.op.layout.inputs && second.op.width() == x.shape(1),
          "mlp: the shapes do not fit");
  return launch(
      "MLP", x.shape(), x.dtype(), std::move(operands), [=](const Arrays& in, Arrays& out) -> Job {
        allocate(out[0]);
        const Tensor x = tensor(in[0]);
        return [up = first.bound(in, x, {}, {}),
                down = second.bound(in, {}, x, tensor(out[0]))]() mutable {
          up.out = down.x = {between_steps(size_t(up.output_rows) * up.width()), up.x.type};
          up.run(*pool);
          down.run(*pool);
        };
      });
}

// Each span's keys, values, start and row count.
using Spans = std::vector<std::tuple<mx::array, mx::array, int, int>>;
// The norm and the matrix ahead of attention, and the matrix after it.
using Projections = std::tuple<OptionalNorm, Tiles, Tiles>;

inline KVRows kv_format_of(const mx::array& buffer, int head_dim) {
  const int bits = buffer.dtype() == mx::uint32 ? buffer.shape(2) * kKVGroup / head_dim - 1 : 0;
  const KVRows format{nullptr, type_of(buffer.dtype()), bits, head_dim};
  require(size_t(format.row_bytes()) == buffer.shape(2) * buffer.itemsize(),
          "attention: the cache does not fit the heads");
  return format;
}

// `sizes` is [heads, kv_heads, head_dim, window, gated]. Returns the output, then each span's keys
// and values. With `projections`, x is the residual stream, and so is the output.
inline Arrays attention(const mx::array& x, const mx::array& rope, const std::array<int, 5>& sizes,
                        float scale, const OptionalNorm& q_norm, const OptionalNorm& k_norm,
                        const Spans& spans, const std::optional<Projections>& projections) {
  Attention op{sizes[0], sizes[1], sizes[2], rope.shape(1), sizes[3], sizes[4] != 0, scale};
  op.q_norm.eps = eps_of(q_norm);
  op.k_norm.eps = eps_of(k_norm);
  const int rows = x.shape(0), width = op.heads * op.head_dim;
  Arrays operands{x, rope, gain_of(q_norm), gain_of(k_norm)};
  std::vector<mx::Shape> shapes{{rows, projections ? x.shape(1) : width}};
  std::vector<mx::Dtype> dtypes{x.dtype()};
  int first_row = 0;
  for (const auto& [keys, values, start, count] : spans) {
    require(start + count <= keys.shape(1), "attention: the cache has no room");
    const KVRows format = kv_format_of(keys, op.head_dim);
    op.spans.push_back({format, format, keys.shape(1), start, count, first_row});
    first_row += count;
    operands.insert(operands.end(), {keys, values});
    shapes.insert(shapes.end(), 2, keys.shape());
    dtypes.insert(dtypes.end(), 2, keys.dtype());
  }
  require(rows > 0 && first_row == rows, "attention: the spans do not cover the rows");
  std::optional<Product> before, after;
  if (projections) {
    const auto& [norm, qkv, output] = *projections;
    before.emplace(qkv, norm, false, rows, operands);
    after.emplace(output, std::nullopt, false, rows, operands);
    require(before->op.layout.inputs == x.shape(1) && after->op.layout.inputs == width &&
                after->op.width() == x.shape(1),
            "attention: the projections do not fit");
  }
  require((before ? before->op.width() : x.shape(1)) == op.input_width(),
          "attention: the rows do not fit the heads");

  auto plan = [=](const Arrays& in, Arrays& out) mutable -> Job {
    allocate(out[0]);
    op.qkv = tensor(in[0]);
    op.rope = in[1].data<float>();
    op.q_norm.gain = tensor(in[2]);
    op.k_norm.gain = tensor(in[3]);
    op.out = tensor(out[0]);
    // Written in place: waiting for MLX to donate the buffer would often copy the whole cache.
    for (size_t i = 1; i < out.size(); ++i) {
      out[i].copy_shared_buffer(in[3 + i]);
      KVSpan& span = op.spans[(i - 1) / 2];
      (i % 2 ? span.keys : span.values).data = out[i].data<char>();
    }
    if (!before) return [op] { op.run(*pool); };
    return [=, first = before->bound(in, op.qkv, {}, {}),
            last = after->bound(in, {}, op.qkv, op.out)]() mutable {
      first.out = op.qkv = {between_steps(size_t(rows) * (first.width() + width)), first.x.type};
      op.out = last.x = op.qkv + size_t(rows) * first.width();
      first.run(*pool);
      op.run(*pool);
      last.run(*pool);
    };
  };
  return launch("Attention", std::move(shapes), dtypes, std::move(operands), std::move(plan));
}

}  // namespace mtp
