"""MLX's export API is experimental, and the simulator rests on it."""

import mlx.core as mx

from .export import export_text

SOURCE = "y[thread_position_in_grid.x] = x[x_shape[0]] + few[0] + count;"


def exported(template):
    kernel = mx.fast.metal_kernel("pin", ["x", "few", "count"], ["y"], SOURCE, header="// top\n")
    return export_text(
        kernel,
        [mx.zeros(8, mx.bfloat16), mx.zeros(7), mx.array(3)],
        output_shapes=[(1,)],
        output_dtypes=[mx.float16],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
        template=template,
    )


def test_export_gives_the_header_the_signature_and_the_source():
    kernel = exported(template=None)
    assert kernel.text == (
        "// top\n"
        f"[[kernel]] void {kernel.callee}(\n"
        "  const device bfloat16_t* x [[buffer(0)]],\n"
        "  const constant int* x_shape [[buffer(1)]],\n"
        "  const constant float* few [[buffer(2)]],\n"
        "  const constant int32_t& count [[buffer(3)]],\n"
        "  device float16_t* y [[buffer(4)]],\n"
        "  uint3 thread_position_in_grid [[thread_position_in_grid]]) {\n"
        f"{SOURCE}\n"
        "}\n"
    )
    assert [buffer.name for buffer in kernel.buffers] == ["x", "x_shape", "few", "count", "y"]
    assert kernel.text[kernel.body_start :].startswith(SOURCE)


def test_export_names_the_template_instance():
    kernel = exported(template=[("T", mx.float16), ("N", -3), ("FLAG", True)])
    assert "template <typename T, int N, bool FLAG>\n" in kernel.definition
    assert kernel.callee.endswith("<float16_t, -3, 1>")
    assert "host_name" in kernel.text
    assert "host_name" not in kernel.definition
