/* What the test programs share. */
#include <migraphx/migraphx.h>
#include <stdio.h>
#include <string.h>

#define REQUIRE(condition)                                                                     \
  do {                                                                                         \
    if (!(condition)) {                                                                        \
      fprintf(stderr, "%s:%d: %s\n%s\n", __FILE__, __LINE__, #condition, hipwright_last_error()); \
      exit(1);                                                                                 \
    }                                                                                          \
  } while (0)

#define OK(call) REQUIRE((call) == migraphx_status_success)

/* The call fails with this status, and a message that holds these words. */
#define FAILS(call, status, words) \
  REQUIRE((call) == migraphx_status_##status && strstr(hipwright_last_error(), words))

static inline void compile(migraphx_program_t program, const char* name, bool offload_copy) {
  migraphx_target_t target;
  migraphx_compile_options_t options;
  OK(migraphx_target_create(&target, name));
  OK(migraphx_compile_options_create(&options));
  OK(migraphx_compile_options_set_offload_copy(options, offload_copy));
  OK(migraphx_program_compile(program, target, options));
  OK(migraphx_compile_options_destroy(options));
  OK(migraphx_target_destroy(target));
}

static inline void add(migraphx_program_parameters_t parameters, const char* name,
                       const_migraphx_shape_t shape, void* buffer) {
  migraphx_argument_t argument;
  OK(migraphx_argument_create(&argument, shape, buffer));
  OK(migraphx_program_parameters_add(parameters, name, argument));
  OK(migraphx_argument_destroy(argument));
}

static inline char* first_buffer(migraphx_arguments_t results) {
  const_migraphx_argument_t result;
  char* buffer;
  OK(migraphx_arguments_get(&result, results, 0));
  OK(migraphx_argument_buffer(&buffer, result));
  return buffer;
}
