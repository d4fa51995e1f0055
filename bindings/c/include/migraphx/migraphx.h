/* hipwright's C interface, with MIGraphX's names and signatures. Link with -lhipwright_c.
 *
 * A call gives its result through its first parameter. A result of a type without `const` is the
 * caller's to destroy; any other lives as long as the object that it came from. `_assign_to` makes
 * one object a copy of another. Threads may share an object for the calls that do not change it,
 * which include running a program. Names that start with `hipwright_` are additions. */
#ifndef HIPWRIGHT_MIGRAPHX_H
#define HIPWRIGHT_MIGRAPHX_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  migraphx_status_success = 0,
  migraphx_status_bad_param = 1,
  migraphx_status_unknown_target = 3,
  migraphx_status_unknown_error = 4
} migraphx_status;

typedef enum {
  migraphx_shape_tuple_type, /* Never used: results are a list of tensors. */
  migraphx_shape_bool_type,
  migraphx_shape_half_type,
  migraphx_shape_float_type,
  migraphx_shape_double_type,
  migraphx_shape_uint8_type,
  migraphx_shape_int8_type,
  migraphx_shape_uint16_type,
  migraphx_shape_int16_type,
  migraphx_shape_int32_type,
  migraphx_shape_int64_type,
  migraphx_shape_uint32_type,
  migraphx_shape_uint64_type,
  migraphx_shape_fp8e4m3fnuz_type,
  migraphx_shape_fp8e4m3fn_type,
  migraphx_shape_fp8e5m2_type,
  migraphx_shape_bf16_type,
  migraphx_shape_fp8e5m2fnuz_type
} migraphx_shape_datatype_t;

#define HIPWRIGHT_HANDLE(name)                                           \
  typedef struct migraphx_##name* migraphx_##name##_t;                   \
  typedef const struct migraphx_##name* const_migraphx_##name##_t;       \
  migraphx_status migraphx_##name##_destroy(migraphx_##name##_t object); \
  migraphx_status migraphx_##name##_assign_to(migraphx_##name##_t to, const_migraphx_##name##_t from)

HIPWRIGHT_HANDLE(argument);
HIPWRIGHT_HANDLE(arguments);
HIPWRIGHT_HANDLE(compile_options);
HIPWRIGHT_HANDLE(dynamic_dimension);
HIPWRIGHT_HANDLE(dynamic_dimensions);
HIPWRIGHT_HANDLE(file_options);
HIPWRIGHT_HANDLE(onnx_options);
HIPWRIGHT_HANDLE(optimals);
HIPWRIGHT_HANDLE(program);
HIPWRIGHT_HANDLE(program_parameter_shapes);
HIPWRIGHT_HANDLE(program_parameters);
HIPWRIGHT_HANDLE(quantize_fp8_options);
HIPWRIGHT_HANDLE(quantize_int8_options);
HIPWRIGHT_HANDLE(shape);
HIPWRIGHT_HANDLE(shapes);
HIPWRIGHT_HANDLE(target);
#undef HIPWRIGHT_HANDLE

/* It belongs to its program, and is not destroyed. */
typedef struct migraphx_context* migraphx_context_t;
typedef const struct migraphx_context* const_migraphx_context_t;

/* Errors */

typedef enum {
  hipwright_error_none,
  hipwright_error_other,
  hipwright_error_invalid_input,
  hipwright_error_out_of_memory,
  hipwright_error_device_lost, /* Only a new process can use the GPU again. */
  hipwright_error_timeout
} hipwright_error_kind;

/* Why this thread's last failed call failed. The text lasts until its next failure. */
const char* hipwright_last_error(void);
hipwright_error_kind hipwright_last_error_kind(void);

/* Targets and devices */

/* The name is "gpu", "wgpu", "cpu" or "ref". */
migraphx_status migraphx_target_create(migraphx_target_t* out, const char* name);
migraphx_status hipwright_device_count(size_t* out);
/* GPUs are numbered as `hipwright devices` lists them. The default is 0. */
migraphx_status hipwright_target_set_device(migraphx_target_t target, size_t device);
/* Caps what all programs of this process may allocate on a GPU. */
migraphx_status hipwright_device_limit_memory(size_t device, size_t bytes);

/* Ranges of lengths */

migraphx_status migraphx_optimals_create(
    migraphx_optimals_t* out, const size_t* sizes, size_t count);
migraphx_status migraphx_dynamic_dimension_create_min_max(
    migraphx_dynamic_dimension_t* out, size_t min, size_t max);
migraphx_status migraphx_dynamic_dimension_create_min_max_optimals(
    migraphx_dynamic_dimension_t* out, size_t min, size_t max, migraphx_optimals_t optimals);
migraphx_status migraphx_dynamic_dimension_is_fixed(
    bool* out, const_migraphx_dynamic_dimension_t range);
migraphx_status migraphx_dynamic_dimension_equal(
    bool* out, const_migraphx_dynamic_dimension_t a, const_migraphx_dynamic_dimension_t b);
migraphx_status migraphx_dynamic_dimensions_create(
    migraphx_dynamic_dimensions_t* out, const const_migraphx_dynamic_dimension_t* ranges,
    size_t count);
migraphx_status migraphx_dynamic_dimensions_size(size_t* out, migraphx_dynamic_dimensions_t ranges);
migraphx_status migraphx_dynamic_dimensions_get(
    const_migraphx_dynamic_dimension_t* out, migraphx_dynamic_dimensions_t ranges, size_t position);

/* Shapes. Strides count elements. The lengths of a dynamic shape are its greatest. */

migraphx_status migraphx_shape_create(
    migraphx_shape_t* out, migraphx_shape_datatype_t type, size_t* lengths, size_t rank);
migraphx_status migraphx_shape_create_with_strides(
    migraphx_shape_t* out, migraphx_shape_datatype_t type, size_t* lengths, size_t rank,
    size_t* strides, size_t stride_count);
migraphx_status migraphx_shape_create_scalar(migraphx_shape_t* out, migraphx_shape_datatype_t type);
migraphx_status migraphx_shape_create_dynamic(
    migraphx_shape_t* out, migraphx_shape_datatype_t type, migraphx_dynamic_dimensions_t ranges);
migraphx_status migraphx_shape_lengths(
    const size_t** out, size_t* rank, const_migraphx_shape_t shape);
migraphx_status migraphx_shape_strides(
    const size_t** out, size_t* rank, const_migraphx_shape_t shape);
migraphx_status migraphx_shape_dyn_dims(
    migraphx_dynamic_dimensions_t* out, const_migraphx_shape_t shape);
migraphx_status migraphx_shape_type(migraphx_shape_datatype_t* out, const_migraphx_shape_t shape);
migraphx_status migraphx_shape_elements(size_t* out, const_migraphx_shape_t shape);
migraphx_status migraphx_shape_bytes(size_t* out, const_migraphx_shape_t shape);
migraphx_status migraphx_shape_ndim(size_t* out, const_migraphx_shape_t shape);
migraphx_status migraphx_shape_equal(bool* out, const_migraphx_shape_t a, const_migraphx_shape_t b);
migraphx_status migraphx_shape_standard(bool* out, const_migraphx_shape_t shape);
migraphx_status migraphx_shape_dynamic(bool* out, const_migraphx_shape_t shape);
/* The offset of the element at a row-major position. */
migraphx_status migraphx_shape_index(size_t* out, const_migraphx_shape_t shape, size_t position);
migraphx_status migraphx_shapes_size(size_t* out, migraphx_shapes_t shapes);
migraphx_status migraphx_shapes_get(
    const_migraphx_shape_t* out, migraphx_shapes_t shapes, size_t position);
migraphx_status migraphx_program_parameter_shapes_size(
    size_t* out, migraphx_program_parameter_shapes_t shapes);
migraphx_status migraphx_program_parameter_shapes_get(
    const_migraphx_shape_t* out, migraphx_program_parameter_shapes_t shapes, const char* name);
/* `out` has room for every name. */
migraphx_status migraphx_program_parameter_shapes_names(
    const char** out, migraphx_program_parameter_shapes_t shapes);

/* Arguments. Copies of one share its buffer. */

/* The buffer stays the caller's. It is device memory for a GPU program without offload copy, and
 * host memory for any other use. */
migraphx_status migraphx_argument_create(
    migraphx_argument_t* out, const_migraphx_shape_t shape, void* buffer);
migraphx_status migraphx_argument_create_empty(
    migraphx_argument_t* out, const_migraphx_shape_t shape);
migraphx_status migraphx_argument_generate(
    migraphx_argument_t* out, const_migraphx_shape_t shape, size_t seed);
migraphx_status migraphx_argument_shape(
    const_migraphx_shape_t* out, const_migraphx_argument_t argument);
migraphx_status migraphx_argument_buffer(char** out, const_migraphx_argument_t argument);
migraphx_status migraphx_argument_equal(
    bool* out, const_migraphx_argument_t a, const_migraphx_argument_t b);
migraphx_status migraphx_argument_save(const_migraphx_argument_t argument, const char* path);
migraphx_status migraphx_argument_load(migraphx_argument_t* out, const char* path);
migraphx_status migraphx_arguments_size(size_t* out, migraphx_arguments_t arguments);
migraphx_status migraphx_arguments_get(
    const_migraphx_argument_t* out, migraphx_arguments_t arguments, size_t position);
migraphx_status migraphx_program_parameters_create(migraphx_program_parameters_t* out);
migraphx_status migraphx_program_parameters_add(
    migraphx_program_parameters_t parameters, const char* name, const_migraphx_argument_t argument);

/* Reading a model. A size that no option fixes is reported as 1, and runs may give it any value. */

migraphx_status migraphx_onnx_options_create(migraphx_onnx_options_t* out);
migraphx_status migraphx_onnx_options_set_input_parameter_shape(
    migraphx_onnx_options_t options, const char* name, size_t* lengths, size_t rank);
migraphx_status migraphx_onnx_options_set_dyn_input_parameter_shape(
    migraphx_onnx_options_t options, const char* name, migraphx_dynamic_dimensions_t ranges);
migraphx_status migraphx_onnx_options_set_default_dim_value(
    migraphx_onnx_options_t options, size_t size);
migraphx_status migraphx_onnx_options_set_default_dyn_dim_value(
    migraphx_onnx_options_t options, const_migraphx_dynamic_dimension_t range);
migraphx_status migraphx_onnx_options_set_external_data_path(
    migraphx_onnx_options_t options, const char* folder);
/* Loops run to their end, so these two change nothing. */
migraphx_status migraphx_onnx_options_set_default_loop_iterations(
    migraphx_onnx_options_t options, int64_t count);
migraphx_status migraphx_onnx_options_set_limit_loop_iterations(
    migraphx_onnx_options_t options, int64_t count);
migraphx_status migraphx_parse_onnx(
    migraphx_program_t* out, const char* path, migraphx_onnx_options_t options);
migraphx_status migraphx_parse_onnx_buffer(
    migraphx_program_t* out, const void* data, size_t size, migraphx_onnx_options_t options);

/* Quantising, before compiling. Calibration data is in host memory, and is copied. */

migraphx_status migraphx_quantize_fp16(migraphx_program_t program);
migraphx_status migraphx_quantize_bf16(migraphx_program_t program);
migraphx_status migraphx_quantize_int8_options_create(migraphx_quantize_int8_options_t* out);
migraphx_status migraphx_quantize_int8_options_add_op_name(
    migraphx_quantize_int8_options_t options, const char* name);
migraphx_status migraphx_quantize_int8_options_add_calibration_data(
    migraphx_quantize_int8_options_t options, migraphx_program_parameters_t batch);
migraphx_status migraphx_quantize_int8(
    migraphx_program_t program, migraphx_target_t target, migraphx_quantize_int8_options_t options);
migraphx_status migraphx_quantize_fp8_options_create(migraphx_quantize_fp8_options_t* out);
migraphx_status migraphx_quantize_fp8_options_add_calibration_data(
    migraphx_quantize_fp8_options_t options, migraphx_program_parameters_t batch);
migraphx_status migraphx_quantize_fp8(
    migraphx_program_t program, migraphx_target_t target, migraphx_quantize_fp8_options_t options);

/* Compiling */

migraphx_status migraphx_compile_options_create(migraphx_compile_options_t* out);
/* Off by default: a GPU program then takes and gives device buffers. */
migraphx_status migraphx_compile_options_set_offload_copy(
    migraphx_compile_options_t options, bool on);
/* There is no fast math, so this changes nothing. */
migraphx_status migraphx_compile_options_set_fast_math(migraphx_compile_options_t options, bool on);
migraphx_status migraphx_compile_options_set_exhaustive_tune_flag(
    migraphx_compile_options_t options, bool on);
/* CPU threads, or 0 for the cores that the process may use. */
migraphx_status hipwright_compile_options_set_threads(
    migraphx_compile_options_t options, size_t threads);
/* An empty program, to be assigned to. */
migraphx_status migraphx_program_create(migraphx_program_t* out);
migraphx_status migraphx_program_compile(
    migraphx_program_t program, migraphx_target_t target, migraphx_compile_options_t options);
/* Without offload copy, a GPU program also lists `main:#output_N` for each output of fixed shape. A
 * run writes the buffers that it is given under those names, and allocates the others. */
migraphx_status migraphx_program_get_parameter_shapes(
    migraphx_program_parameter_shapes_t* out, migraphx_program_t program);
migraphx_status migraphx_program_get_output_shapes(
    migraphx_shapes_t* out, migraphx_program_t program);
migraphx_status migraphx_program_print(const_migraphx_program_t program);
migraphx_status migraphx_program_sort(migraphx_program_t program);

/* Running */

migraphx_status migraphx_program_run(
    migraphx_arguments_t* out, migraphx_program_t program,
    migraphx_program_parameters_t parameters);
/* Makes the run a part of the work on `stream`, a hipStream_t or a CUstream, and does not wait
 * unless results go to the host. Buffers must live until it has run. `type_name` is not read. */
migraphx_status migraphx_program_run_async(
    migraphx_arguments_t* out, migraphx_program_t program, migraphx_program_parameters_t parameters,
    void* stream, const char* type_name);
migraphx_status migraphx_program_experimental_get_context(
    migraphx_context_t* out, const_migraphx_program_t program);
/* Waits for the program's asynchronous runs, and reports an index out of range in any. */
migraphx_status migraphx_context_finish(const_migraphx_context_t context);
/* A stream whose earlier work each run on device buffers waits for. */
migraphx_status migraphx_context_get_queue(void** out, migraphx_context_t context);
/* Runs at the ends of the declared ranges. Afterwards no run compiles. */
migraphx_status hipwright_program_warm_up(migraphx_program_t program);
/* Makes each later run fail once it has taken this long, or never with 0. */
migraphx_status hipwright_program_set_timeout(migraphx_program_t program, uint64_t milliseconds);

/* Saved programs */

migraphx_status migraphx_file_options_create(migraphx_file_options_t* out);
/* "msgpack" and "json" both stand for hipwright's one format. */
migraphx_status migraphx_file_options_set_file_format(
    migraphx_file_options_t options, const char* format);
/* The GPU that `migraphx_load` puts a program on. */
migraphx_status hipwright_file_options_set_device(migraphx_file_options_t options, size_t device);
migraphx_status migraphx_save(
    migraphx_program_t program, const char* path, migraphx_file_options_t options);
migraphx_status migraphx_load(
    migraphx_program_t* out, const char* path, migraphx_file_options_t options);

#ifdef __cplusplus
}
#endif

#endif
