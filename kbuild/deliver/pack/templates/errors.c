/* How a call fails: it leaves a message for its thread, and returns a CUresult. */
#include <stdarg.h>

#define KB_TRY(...)                        \
  do {                                     \
    const CUresult status = (__VA_ARGS__); \
    if (status) return status;             \
  } while (0)
#define KB_DRIVER(function, ...) KB_TRY(kb_checked(#function, function(__VA_ARGS__)))

/* A planner's check. An operation that has failed comes first, since it spoils the test. */
#define KB_CHECK(test, ...)                       \
  do {                                            \
    const int holds = (test);                     \
    if (failure) return kb_refuse("%s", failure); \
    if (!holds) return kb_refuse(__VA_ARGS__);    \
  } while (0)

static _Thread_local char kb_problem[1024];

__attribute__((format(printf, 1, 2))) static CUresult kb_refuse(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(kb_problem, sizeof kb_problem, format, arguments);
  va_end(arguments);
  return CUDA_ERROR_INVALID_VALUE;
}

static CUresult kb_checked(const char* function, CUresult status) {
  if (status) {
    const char* text = NULL;
    cuGetErrorString(status, &text);
    kb_refuse("`%s` %s", function, text ? text : "failed");
  }
  return status;
}
