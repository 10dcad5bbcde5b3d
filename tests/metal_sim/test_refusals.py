"""Seeded mistakes that Apple's compiler is known to refuse, and legal code that resembles them."""

import mlx.core as mx
import pytest

from . import metal_kernel
from .launching import launch

NO_SPACE = "needs an address space"
TO_BFLOAT = "no implicit conversion to bfloat"

# name: (header, body, what the message must say)
MISTAKES = {
    "syntax": ("", "y[i] = x[i]", "expected ';'"),
    "lambda": ("", "auto f = [&](float v) { return v; }; y[i] = f(x[i]);", "no lambdas"),
    "double": ("", "double v = x[i]; y[i] = v;", "no double"),
    "long long": ("", "long long v = i; y[i] = v;", "no long long"),
    "new": ("", "auto p = new float; y[i] = *p;", "no new"),
    "std": ("", "y[i] = std::max(x[i], 0.0f);", "no standard library"),
    "standard header": ("#include <cmath>", "y[i] = 0;", "not found"),
    "exception": ("", "throw 1;", "exceptions disabled"),
    "goto": ("", "goto end; end: y[i] = 0;", "no goto"),
    "virtual": ("struct S { virtual void f() {} };", "y[i] = 0;", "no virtual"),
    "recursion": ("int f(int n) { return n ? f(n - 1) : 0; }", "y[i] = f(i);", "no recursion"),
    "variable-size array": ("", "float a[i + 1]; y[i] = 0;", "variable length array"),
    "C++20": ("float f(auto v) { return v; }", "y[i] = f(1);", "C\\+\\+20"),
    "static local": ("", "static int n = 0; y[i] = n;", "no static"),
    "file-scope constant": ("constexpr int N = 4;", "y[i] = N;", "`constant` address space"),
    "local pointer": ("", "float v = 0; float* p = &v; y[i] = *p;", NO_SPACE),
    "pointer in a cast": ("", "float v = 0; y[i] = *(const uint*)&v;", NO_SPACE),
    "template reference": ("template <typename U> void f(U& v) {}", "y[i] = 0;", NO_SPACE),
    "array reference": ("void f(float (&a)[4]) {}", "y[i] = 0;", NO_SPACE),
    "cast across spaces": ("", "y[i] = *(const thread float*)x;", "cross address spaces"),
    "mixed spaces": ("void f(const constant float* p) {}", "f(x);", "no matching function"),
    "store to an input": ("", "x[i] = 0;", "read-only"),
    "threadgroup variable in a helper": ("void f() { threadgroup int t; }", "", "address space"),
    "float to bfloat": ("", "bfloat16_t v = x[i]; y[i] = v;", TO_BFLOAT),
    "float literal to bfloat": ("", "bfloat16_t v = 0.0f; y[i] = v;", TO_BFLOAT),
    "bfloat plus-equals float": ("", "bfloat v = bfloat(1); v += x[i]; y[i] = v;", TO_BFLOAT),
    "bfloat in a conditional": ("", "y[i] = i ? bfloat(x[i]) : -INFINITY;", "conditional"),
    "implicit vector conversion": ("", "float4 v = half4(1); y[i] = v.x;", "no viable conversion"),
    "as_type changes the size": ("", "y[i] = as_type<half>(x[i]);", "same size"),
    "ambiguous overload": ("", "y[i] = min(i, 3);", "ambiguous"),
    "named half": ("", "int half = 16; y[i] = half;", "reserved name"),
    "named bfloat16": ("", "int bfloat16 = 1; y[i] = bfloat16;", "reserved name"),
    "named kernel": ("", "int kernel = 4; y[i] = kernel;", "reserved name"),
    "named thread": ("void f(uint thread) {}", "y[i] = 0;", "reserved name"),
    "named grid_size": ("", "uint grid_size = 4; y[i] = grid_size;", "reserved name"),
    "both widths": ("", "y[i] = thread_execution_width + threads_per_simdgroup;", "both appear"),
    "over 32 KB": ("", "threadgroup float a[8192], b[1]; y[i] = 0;", "32772 bytes"),
}


@pytest.mark.parametrize(("header", "body", "message"), MISTAKES.values(), ids=MISTAKES)
def test_mistake_is_a_runtime_error(header, body, message):
    with pytest.raises(RuntimeError, match=message):
        launch(body, header=header)


def test_error_quotes_the_line():
    with pytest.raises(RuntimeError, match=r"line \d+: bfloat v = x\[i\];$"):
        launch("y[i] = 0;\nbfloat v = x[i];\ny[i] = v;")


def test_conversion_is_refused_only_for_bfloat():
    body = "T v = float(x[i]) * 2; y[i] = v;"
    assert launch(body, mx.ones(32, mx.float16)).tolist() == [2] * 32
    with pytest.raises(RuntimeError, match=TO_BFLOAT):
        launch(body, mx.ones(32, mx.bfloat16))


def test_small_input_is_not_a_device_pointer():
    header = "float first(const device float* p) { return *p; }"
    assert launch("y[i] = first(x);", mx.ones(8), header=header).tolist() == [1] * 32
    with pytest.raises(RuntimeError, match="no matching function"):
        launch("y[i] = first(x);", mx.ones(7), header=header)


def test_more_than_1024_threads():
    assert launch("y[i] = i;", threads=1024)[-1] == 1023
    with pytest.raises(ValueError, match="1024"):
        launch("y[i] = i;", threads=32, group=1025)


def test_more_than_31_buffers():
    def launch_with(count):
        names = [f"x{index}" for index in range(count - 1)]
        return metal_kernel("many", names, ["y"], "y[0] = x29;")(
            inputs=list(range(count - 1)),
            output_shapes=[(1,)],
            output_dtypes=[mx.int32],
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
        )

    assert launch_with(31)[0].item() == 29
    with pytest.raises(RuntimeError, match="32 buffers"):
        launch_with(32)


def test_legal_lookalikes_are_accepted():
    header = """
        #include <metal_stdlib>
        #pragma METAL fp contract(off)
        // A comment may say double, kernel, std:: or float* p.
        constant constexpr int WIDTH = 2;
        static constant const float TABLE[WIDTH] = {1.0, 2e0};
        using Row = const device float*;
        struct Sum {
          static constant constexpr int START = 0;
          float total;
          void add(thread const float& value) thread { total += value; }
        };
        template <typename U, int N>
        METAL_FUNC U last(const thread U (&values)[N]) { return values[N - 1]; }
        inline int area(int U, int V) { return (U * V) & 7; }
    """
    body = """
        threadgroup float whole_limit[8192];
        threadgroup float* own = whole_limit + i;
        Row row = x;
        auto& element = row[i];
        float values[WIDTH] = {0, element * float(WIDTH) * sizeof(T) * 0.25};
        Sum sum{Sum::START};
        #pragma unroll
        for (int j = 0; j < WIDTH; j++) sum.add(float(TABLE[j]));
        #pragma clang loop unroll(full)
        for (int j = 0; j < WIDTH; j++) sum.add(area(j, 4));
        if constexpr (is_same_v<T, float>) *own = last(values) + sum.total;
        y[i] = *own;
    """
    assert launch(body, header=header).tolist() == [2 * i + 7 for i in range(32)]
