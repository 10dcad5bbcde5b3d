// Wraps a kernel as an MLX primitive, so that it stays in the lazy graph.
#pragma once

#include <functional>
#include <optional>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "pool.h"
#include "tensor.h"

namespace mx = mlx::core;

namespace mtp {

using Arrays = std::vector<mx::array>;
using OptionalArray = std::optional<mx::array>;
using OptionalNorm = std::optional<std::pair<mx::array, float>>;
using Job = std::function<void()>;

inline Pool* pool = nullptr;  // never freed: its threads outlive the interpreter

inline mx::Stream cpu_stream() { return mx::default_stream(mx::Device::cpu); }

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline Type type_of(mx::Dtype dtype) {
  if (dtype == mx::float16) return Type::f16;
  return dtype == mx::bfloat16 ? Type::bf16 : Type::f32;
}

// An absent operand travels as an empty array, so that every operand keeps its index.
inline mx::array or_empty(const OptionalArray& array) {
  static const mx::array* empty = new mx::array(std::initializer_list<float>{});
  return array ? *array : *empty;
}
inline mx::array gain_of(const OptionalNorm& norm) { return norm ? norm->first : or_empty({}); }
inline float eps_of(const OptionalNorm& norm) { return norm ? norm->second : 0; }

inline Tensor tensor(const mx::array& array) {
  if (array.size() == 0) return {};
  return {const_cast<char*>(array.data<char>()), type_of(array.dtype())};
}

inline void allocate(mx::array& out) { out.set_data(mx::allocator::malloc(out.nbytes())); }

// Runs `plan` once the buffers exist. The job that it returns runs on the stream's thread.
class Kernel : public mx::Primitive {
 public:
  using Plan = std::function<Job(const Arrays&, Arrays&)>;
  Kernel(const char* name, Plan plan)
      : Primitive(cpu_stream()), name_(name), plan_(std::move(plan)) {}

  // Keeps the operands that are computed already, and returns the others for the graph's inputs.
  // MLX's bookkeeping for an input costs more than a small matrix takes to multiply.
  Arrays keep_finished(Arrays operands) {
    Arrays inputs;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (operands[i].is_available() && operands[i].flags().row_contiguous) continue;
      inputs.push_back(std::exchange(operands[i], or_empty({})));
      places_.push_back(i);
    }
    kept_ = std::make_shared<const Arrays>(std::move(operands));
    return inputs;
  }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    auto& encoder = mx::cpu::get_command_encoder(stream());
    Arrays operands = kept_ ? *kept_ : inputs;
    for (size_t i = 0; i < places_.size(); ++i) {
      const mx::array& input = inputs[i];
      operands[places_[i]] = input.flags().row_contiguous ? input : compact(input, encoder);
    }
    // The job outlives this primitive, and MLX keeps only the graph's inputs alive for it.
    encoder.dispatch([job = plan_(operands, outputs), kept = kept_] { job(); });
  }
  void eval_gpu(const Arrays&, Arrays&) override { throw std::runtime_error("CPU only"); }
  const char* name() const override { return name_; }

 private:
  static mx::array compact(const mx::array& view, mx::cpu::CommandEncoder& encoder) {
    mx::array copy(view.shape(), view.dtype(), nullptr, {});
    allocate(copy);
    encoder.add_temporary(copy);
    encoder.dispatch([from = view.data<char>(), to = copy.data<char>(), shape = view.shape(),
                      strides = view.strides(), count = view.size(), item = view.itemsize()] {
      for (size_t i = 0; i < count; ++i) {
        int64_t at = 0, rest = i;
        for (int axis = shape.size() - 1; axis >= 0; rest /= shape[axis--]) {
          at += rest % shape[axis] * strides[axis];
        }
        std::memcpy(to + i * item, from + at * int64_t(item), item);
      }
    });
    return copy;
  }

  const char* name_;
  Plan plan_;
  std::shared_ptr<const Arrays> kept_;
  std::vector<int> places_;  // of the inputs among the operands
};

// The plan gets every operand, in order and contiguous.
inline Arrays launch(const char* name, std::vector<mx::Shape> shapes,
                     const std::vector<mx::Dtype>& dtypes, Arrays operands, Kernel::Plan plan) {
  const auto kernel = std::make_shared<Kernel>(name, std::move(plan));
  return mx::array::make_arrays(std::move(shapes), dtypes, kernel,
                                kernel->keep_finished(std::move(operands)));
}

inline mx::array launch(const char* name, mx::Shape shape, mx::Dtype dtype, Arrays operands,
                        Kernel::Plan plan) {
  const auto kernel = std::make_shared<Kernel>(name, std::move(plan));
  return mx::array(std::move(shape), dtype, kernel, kernel->keep_finished(std::move(operands)));
}

}  // namespace mtp
