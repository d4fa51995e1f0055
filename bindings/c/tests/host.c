/* MIGraphX's usual order of calls on host buffers: host LOOKUP.onnx SCRATCH_FILE.
 * The model is y = {5, 6, 7}[i], for any number of indices i. */
#include "check.h"

/* Looks up every other one of four indices, and so passes a strided buffer. */
static migraphx_status look_up(migraphx_program_t program, int64_t first, float found[2]) {
  int64_t indices[] = {first, -99, 0, -99};
  size_t length = 2, stride = 2;
  migraphx_shape_t shape;
  migraphx_program_parameters_t parameters;
  migraphx_arguments_t results;
  OK(migraphx_shape_create_with_strides(&shape, migraphx_shape_int64_type, &length, 1, &stride, 1));
  OK(migraphx_program_parameters_create(&parameters));
  add(parameters, "i", shape, indices);
  const migraphx_status status = migraphx_program_run(&results, program, parameters);
  if (status == migraphx_status_success) {
    memcpy(found, first_buffer(results), 2 * sizeof(float));
    OK(migraphx_arguments_destroy(results));
  }
  OK(migraphx_program_parameters_destroy(parameters));
  OK(migraphx_shape_destroy(shape));
  return status;
}

static void require_right_results(migraphx_program_t program) {
  float found[2];
  OK(look_up(program, 2, found));
  REQUIRE(found[0] == 7 && found[1] == 5);
}

static migraphx_program_t parse_with_a_range(const char* path) {
  migraphx_onnx_options_t options;
  migraphx_dynamic_dimension_t range;
  migraphx_program_t program;
  OK(migraphx_onnx_options_create(&options));
  OK(migraphx_dynamic_dimension_create_min_max(&range, 1, 4));
  OK(migraphx_onnx_options_set_default_dyn_dim_value(options, range));
  OK(migraphx_parse_onnx(&program, path, options));
  FAILS(migraphx_parse_onnx_buffer(&program, "<html>", 6, options), unknown_error, "web page");
  OK(migraphx_dynamic_dimension_destroy(range));
  OK(migraphx_onnx_options_destroy(options));
  return program;
}

static void describes_its_parameters(migraphx_program_t program) {
  migraphx_program_parameter_shapes_t shapes;
  const_migraphx_shape_t shape;
  migraphx_shape_datatype_t type;
  const char* name;
  size_t count, bytes;
  bool is_dynamic;
  OK(migraphx_program_get_parameter_shapes(&shapes, program));
  OK(migraphx_program_parameter_shapes_size(&count, shapes));
  REQUIRE(count == 1);
  OK(migraphx_program_parameter_shapes_names(&name, shapes));
  OK(migraphx_program_parameter_shapes_get(&shape, shapes, name));
  OK(migraphx_shape_type(&type, shape));
  OK(migraphx_shape_bytes(&bytes, shape));
  OK(migraphx_shape_dynamic(&is_dynamic, shape));
  REQUIRE(!strcmp(name, "i") && type == migraphx_shape_int64_type && bytes == 32 && is_dynamic);
  FAILS(migraphx_program_parameter_shapes_get(&shape, shapes, "j"), bad_param, "no parameter");
  OK(migraphx_program_parameter_shapes_destroy(shapes));
}

static void arguments_are_generated_and_saved(const char* path) {
  size_t lengths[] = {2, 3};
  migraphx_shape_t shape;
  migraphx_argument_t generated, loaded, zeros;
  bool equal;
  OK(migraphx_shape_create(&shape, migraphx_shape_half_type, lengths, 2));
  OK(migraphx_argument_generate(&generated, shape, 1));
  OK(migraphx_argument_create_empty(&zeros, shape));
  OK(migraphx_argument_save(generated, path));
  OK(migraphx_argument_load(&loaded, path));
  OK(migraphx_argument_equal(&equal, loaded, zeros));
  REQUIRE(!equal);
  OK(migraphx_argument_assign_to(zeros, generated));
  OK(migraphx_argument_destroy(generated));
  OK(migraphx_argument_equal(&equal, loaded, zeros));
  REQUIRE(equal);
  OK(migraphx_argument_destroy(zeros));
  OK(migraphx_argument_destroy(loaded));
  OK(migraphx_shape_destroy(shape));
}

static void mistakes_are_named(migraphx_program_t program) {
  size_t huge[] = {SIZE_MAX, SIZE_MAX}, bytes;
  float found[2];
  migraphx_target_t target;
  migraphx_shape_t shape;
  migraphx_program_t absent;
  FAILS(look_up(program, 3, found), bad_param, "out of range");
  REQUIRE(hipwright_last_error_kind() == hipwright_error_invalid_input);
  FAILS(look_up(NULL, 0, found), bad_param, "null");
  FAILS(migraphx_target_create(&target, "tpu"), unknown_target, "tpu");
  FAILS(migraphx_load(&absent, "absent.mxr", NULL), unknown_error, "absent.mxr");
  FAILS(migraphx_quantize_fp16(program), bad_param, "compiled already");
  FAILS(migraphx_shape_create(&shape, migraphx_shape_tuple_type, huge, 2), bad_param, "type");
  OK(migraphx_shape_create(&shape, migraphx_shape_float_type, huge, 2));
  FAILS(migraphx_shape_bytes(&bytes, shape), bad_param, "too large");
  OK(migraphx_shape_destroy(shape));
}

int main(int count, char** words) {
  REQUIRE(count == 3);
  float found[2];
  migraphx_program_t program = parse_with_a_range(words[1]), loaded;
  describes_its_parameters(program);
  FAILS(look_up(program, 0, found), bad_param, "not compiled");
  compile(program, "cpu", false);
  OK(hipwright_program_warm_up(program));
  require_right_results(program);
  mistakes_are_named(program);

  OK(migraphx_save(program, words[2], NULL));
  OK(migraphx_load(&loaded, words[2], NULL));
  OK(migraphx_program_assign_to(program, loaded));
  OK(migraphx_program_destroy(loaded));
  describes_its_parameters(program);
  require_right_results(program);
  OK(migraphx_program_destroy(program));

  arguments_are_generated_and_saved(words[2]);
  return 0;
}
