/* A run on the caller's stream and buffers, with NVIDIA's driver: stream LOOKUP.onnx.
 * The model is y = {5, 6, 7}[i]. */
#include "check.h"

/* As in cuda.h, which need not be installed. */
int cuStreamCreate(void** stream, unsigned flags);
int cuStreamDestroy_v2(void* stream);
int cuStreamSynchronize(void* stream);
int cuMemAlloc_v2(void** buffer, size_t bytes);
int cuMemFree_v2(void* buffer);
int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, void* stream);
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, void* stream);

#define CUDA(call) REQUIRE((call) == 0)

static void* allocate(migraphx_program_parameters_t parameters,
                      migraphx_program_parameter_shapes_t shapes, const char* name) {
  const_migraphx_shape_t shape;
  size_t bytes;
  void* buffer;
  OK(migraphx_program_parameter_shapes_get(&shape, shapes, name));
  OK(migraphx_shape_bytes(&bytes, shape));
  CUDA(cuMemAlloc_v2(&buffer, bytes));
  add(parameters, name, shape, buffer);
  return buffer;
}

static void refuses_an_absent_device(migraphx_program_t program) {
  migraphx_target_t target;
  size_t count;
  OK(hipwright_device_count(&count));
  OK(migraphx_target_create(&target, "gpu"));
  OK(hipwright_target_set_device(target, count));
  FAILS(migraphx_program_compile(program, target, NULL), unknown_error, "there is no GPU");
  OK(migraphx_target_destroy(target));
}

int main(int count, char** words) {
  REQUIRE(count == 2);
  migraphx_program_t program;
  migraphx_program_parameter_shapes_t shapes;
  migraphx_program_parameters_t parameters;
  migraphx_context_t context;
  void* stream;
  OK(migraphx_parse_onnx(&program, words[1], NULL));
  refuses_an_absent_device(program);
  /* This also leaves the device's primary context current on this thread. */
  compile(program, "gpu", false);
  OK(migraphx_program_experimental_get_context(&context, program));
  OK(migraphx_program_get_parameter_shapes(&shapes, program));
  OK(migraphx_program_parameters_create(&parameters));
  void* input = allocate(parameters, shapes, "i");
  void* output = allocate(parameters, shapes, "main:#output_0");
  CUDA(cuStreamCreate(&stream, 1));

  for (int64_t index = 0; index <= 3; ++index) {
    migraphx_arguments_t results;
    float found;
    CUDA(cuMemcpyHtoDAsync_v2(input, &index, sizeof index, stream));
    OK(migraphx_program_run_async(&results, program, parameters, stream, "ihipStream_t"));
    CUDA(cuMemcpyDtoHAsync_v2(&found, output, sizeof found, stream));
    CUDA(cuStreamSynchronize(stream));
    REQUIRE(first_buffer(results) == output && (index == 3 || found == 5 + index));
    OK(migraphx_arguments_destroy(results));
  }
  FAILS(migraphx_context_finish(context), bad_param, "out of range");

  CUDA(cuStreamDestroy_v2(stream));
  CUDA(cuMemFree_v2(input));
  CUDA(cuMemFree_v2(output));
  OK(migraphx_program_parameters_destroy(parameters));
  OK(migraphx_program_parameter_shapes_destroy(shapes));
  OK(migraphx_program_destroy(program));
  return 0;
}
