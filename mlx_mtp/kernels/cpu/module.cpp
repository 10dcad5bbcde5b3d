// The Python module: each operation checks its shapes and hands its buffers to a kernel.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "attention.h"
#include "gated_delta.h"
#include "matmul.h"
#include "pick.h"
#include "primitive.h"
#include "training_ops.h"

namespace mtp {
namespace {

// `format` is [outputs, inputs, bits, group size].
Layout layout_of(const std::vector<int>& format, mx::Dtype dtype) {
  return {format[1], format[2], format[3], type_of(dtype)};
}

mx::array matmul(const mx::array& x, const mx::array& tiles, const std::vector<int>& format,
                 mx::Dtype weight_type, const OptionalArray& bias, const OptionalNorm& norm,
                 bool swiglu, const OptionalArray& residual, const OptionalArray& experts,
                 mx::Dtype dtype) {
  Matmul op{layout_of(format, weight_type), format[0], swiglu};
  mx::Shape shape = experts ? experts->shape() : mx::Shape{x.shape(0)};
  op.input_rows = x.size() / op.layout.inputs;
  op.output_rows = experts ? experts->size() : op.input_rows;
  op.expert_count = tiles.shape(0);
  op.norm.eps = eps_of(norm);
  shape.push_back(swiglu ? op.outputs / 2 : op.outputs);
  require(x.size() > 0 && x.shape(-1) == op.layout.inputs, "matmul: x does not fit the matrix");
  require(!residual || residual->shape() == shape, "matmul: the residual has the wrong shape");
  Arrays inputs{x, tiles, or_empty(bias), gain_of(norm), or_empty(residual), or_empty(experts)};
  return launch("Matmul", shape, dtype, std::move(inputs),
                [op](const Arrays& in, Arrays& out) mutable -> Job {
                  allocate(out[0]);
                  op.x = tensor(in[0]);
                  op.weights = in[1].data<char>();
                  op.bias = tensor(in[2]);
                  op.norm.gain = tensor(in[3]);
                  op.residual = tensor(in[4]);
                  op.experts = reinterpret_cast<const uint32_t*>(tensor(in[5]).data);
                  op.out = tensor(out[0]);
                  return [op] { op.run(*pool); };
                });
}

mx::array embed(const mx::array& ids, const mx::array& tiles, const std::vector<int>& format,
                mx::Dtype weight_type) {
  const Layout layout = layout_of(format, weight_type);
  const int count = ids.size();
  const uint32_t last = format[0] - 1;
  Arrays inputs{ids.itemsize() == 4 ? ids : mx::astype(ids, mx::uint32), tiles};
  return launch("Embed", {count, layout.inputs}, mx::float32, std::move(inputs),
                [=](const Arrays& in, Arrays& out) -> Job {
                  allocate(out[0]);
                  return [=, id = in[0].data<uint32_t>(), table = in[1].data<char>(),
                          rows = out[0].data<float>()] {
                    for (int i = 0; i < count; ++i) {
                      const uint32_t row = std::min(id[i], last);
                      unpack_output(table + row / kTile * layout.tile_bytes(), layout, row % kTile,
                                    rows + size_t(i) * layout.inputs);
                    }
                  };
                });
}

mx::array rms_norm(const mx::array& x, const mx::array& gain, float eps) {
  const int width = x.shape(-1);
  const size_t size = x.size();
  require(gain.size() == size_t(width), "rms_norm: the gain has the wrong size");
  return launch(
      "RMSNorm", x.shape(), x.dtype(), {x, gain}, [=](const Arrays& in, Arrays& out) -> Job {
        allocate(out[0]);
        return [=, from = tensor(in[0]), norm = Norm{tensor(in[1]), eps}, to = tensor(out[0])] {
          std::vector<float> row(width);
          for (size_t at = 0; at < size; at += width) {
            (from + at).read(row.data(), width);
            norm.apply(row.data(), width);
            (to + at).write(row.data(), width);
          }
        };
      });
}

KVRows kv_format_of(const mx::array& buffer, int head_dim) {
  const int bits = buffer.dtype() == mx::uint32 ? buffer.shape(2) * kKVGroup / head_dim - 1 : 0;
  return {nullptr, type_of(buffer.dtype()), bits, head_dim};
}

// `sizes` is [heads, kv_heads, head_dim, window, gated]. `buffers` holds each span's keys and
// values, and `extents` its start and row count. Returns the output, then the buffers.
Arrays attention(const mx::array& qkv, const mx::array& rope, const std::vector<int>& sizes,
                 float scale, const OptionalNorm& q_norm, const OptionalNorm& k_norm,
                 const Arrays& buffers, const std::vector<int>& extents) {
  Attention op{sizes[0], sizes[1], sizes[2], rope.shape(1), sizes[3], sizes[4] != 0, scale};
  op.q_norm.eps = eps_of(q_norm);
  op.k_norm.eps = eps_of(k_norm);
  int rows = 0;
  for (size_t i = 0; i < extents.size(); rows += extents[i + 1], i += 2) {
    const KVRows format = kv_format_of(buffers[i], op.head_dim);
    op.spans.push_back({format, format, buffers[i].shape(1), extents[i], extents[i + 1], rows});
    require(size_t(format.row_bytes()) == buffers[i].shape(2) * buffers[i].itemsize(),
            "attention: the cache does not fit the heads");
    require(extents[i] + extents[i + 1] <= buffers[i].shape(1), "attention: the cache has no room");
  }
  require(rows == qkv.shape(0), "attention: the spans do not cover the rows");
  Arrays inputs{qkv, rope, gain_of(q_norm), gain_of(k_norm)};
  std::vector<mx::Shape> shapes{{rows, op.heads * op.head_dim}};
  std::vector<mx::Dtype> dtypes{qkv.dtype()};
  for (const mx::array& buffer : buffers) {
    inputs.push_back(buffer);
    shapes.push_back(buffer.shape());
    dtypes.push_back(buffer.dtype());
  }
  auto plan = [op](const Arrays& in, Arrays& out) mutable -> Job {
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
    return [op] { op.run(*pool); };
  };
  return mx::array::make_arrays(std::move(shapes), dtypes,
                                std::make_shared<Kernel>("Attention", std::move(plan)), inputs);
}

// `inputs` is [x, conv, a_log, dt_bias, gain, window, memory]. Returns [output, window, memory].
Arrays gated_delta(const Arrays& inputs, int key_heads, float eps) {
  const mx::array &x = inputs[0], &window = inputs[5], &memory = inputs[6];
  require(memory.dtype() == mx::float32 && x.size() > 0,
          "gated_delta: needs rows and float32 memory");
  GatedDelta op{x.shape(0),      key_heads,       memory.shape(0),
                memory.shape(2), memory.shape(1), inputs[1].shape(0)};
  auto plan = [op, eps](const Arrays& in, Arrays& out) mutable -> Job {
    for (mx::array& output : out) allocate(output);
    op.x = tensor(in[0]);
    op.conv = tensor(in[1]);
    op.a_log = tensor(in[2]);
    op.dt_bias = tensor(in[3]);
    op.norm = {tensor(in[4]), eps};
    op.window = tensor(in[5]);
    op.memory = in[6].data<float>();
    op.out = tensor(out[0]);
    op.new_window = tensor(out[1]);
    op.new_memory = out[2].data<float>();
    return [op] { op.run(*pool); };
  };
  return mx::array::make_arrays(
      {{op.rows, op.value_heads * op.value_dim}, window.shape(), memory.shape()},
      {x.dtype(), x.dtype(), mx::float32}, std::make_shared<Kernel>("GatedDelta", std::move(plan)),
      inputs);
}

mx::array pick(const mx::array& logits, float temp, float top_p, float min_p, int top_k,
               const std::vector<uint64_t>& keys) {
  require(logits.ndim() == 2 && size_t(logits.shape(0)) == keys.size(), "pick: needs a key a row");
  const Pick op{logits.shape(1), temp, top_p, min_p, top_k};
  return launch(
      "Pick", {logits.shape(0)}, mx::uint32, {logits}, [=](const Arrays& in, Arrays& out) -> Job {
        allocate(out[0]);
        return [=, rows = tensor(in[0]), picks = out[0].data<uint32_t>()] {
          pool->run(keys.size(),
                    [&](int r) { picks[r] = op.run(rows + size_t(r) * op.vocabulary, keys[r]); });
        };
      });
}

// Reads the array and does next to nothing with it: the bandwidth that the matmul is held to.
mx::array read_through(const mx::array& x) {
  return launch("ReadThrough", {}, mx::uint32, {x}, [](const Arrays& in, Arrays& out) -> Job {
    allocate(out[0]);
    return [bytes = in[0].data<char>(), size = in[0].nbytes(), result = out[0].data<uint32_t>()] {
      constexpr size_t kChunk = 64 << 10;
      std::atomic<uint32_t> all{0};
      pool->run(size / kChunk, [&](int chunk) {
        Words seen{};
        for (const char *at = bytes + chunk * kChunk, *end = at + kChunk; at < end; at += 64) {
          __builtin_prefetch(at + kPrefetchBytes);
          MTP_UNROLL for (size_t i = 0; i < 64; i += sizeof seen) seen |= load<Words>(at + i);
        }
        for (int lane = 1; lane < kLanes; ++lane) seen[0] |= seen[lane];
        all |= seen[0];
      });
      *result = all;
    };
  });
}

}  // namespace
}  // namespace mtp

NB_MODULE(MTP_MODULE, module) {
  module.def("start", [](int threads) {
    if (!mtp::pool) mtp::pool = new mtp::Pool(threads);
  });
  module.def("matmul", mtp::matmul);
  module.def("embed", mtp::embed);
  module.def("rms_norm", mtp::rms_norm);
  module.def("attention", mtp::attention);
  module.def("gated_delta", mtp::gated_delta);
  module.def("pick", mtp::pick);
  module.def("exp", mtp::exp_of);
  module.def("gemm", mtp::gemm);
  module.def("read_through", mtp::read_through);
}
