/* Turns a buffer's strides into the planner's inputs, by the rule of the Python package's strides.py. */

enum { KB_DENSE = -1 }; /* passed for a stride, it has the planner nest that axis on the next */

typedef struct {
  char text[192];
} kb_list;

KB_HELPER kb_list kb_show_list(const int64_t* items, int count) {
  kb_list list = {""};
  size_t used = 0;
  for (int i = 0; i < count && used < sizeof list.text; ++i)
    used += snprintf(list.text + used, sizeof list.text - used, i ? ", %lld" : "%lld", (long long)items[i]);
  return list;
}

KB_HELPER CUresult kb_refuse_stride(const char* name, int rank, const int64_t* shape, const int64_t* strides,
                                    int axis, int64_t nested) {
  const kb_list lengths = kb_show_list(shape, rank), steps = kb_show_list(strides, rank);
  if (strides[axis] < 0)
    return kb_refuse("`%s` has a negative stride: its shape is [%s] and its strides are [%s]. Pass a contiguous array",
                     name, lengths.text, steps.text);
  return kb_refuse("`%s` has strides that are not contiguous and row-major: its shape is [%s] and its strides are [%s],"
                   " and axis %d needs a stride of %lld. Pass a contiguous array, or have the recipe read `%s.stride(%d)`",
                   name, lengths.text, steps.text, axis, (long long)nested, name, axis);
}

/* `inputs` has the planner's input for each axis whose stride the recipe reads, and null for the
 * others. A shape that has failed, or has a negative size, is left for the planner to refuse. */
KB_HELPER CUresult kb_read_strides(const kb_failure* failure, const char* name, int rank, const int64_t* shape,
                                   const int64_t* strides, int64_t* const* inputs) {
  if (*failure || !strides) return CUDA_SUCCESS;
  for (int axis = 0; axis < rank; ++axis)
    if (shape[axis] <= 0) return CUDA_SUCCESS;
  int64_t nested = 1;   /* the stride of the next axis, if it nests on those after it */
  int64_t* input = NULL; /* what the next axis longer than 1 sets, if anything */
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (inputs[axis]) input = inputs[axis];
    if (shape[axis] == 1) continue;
    if (strides[axis] != nested) {
      if (!input || strides[axis] < 0) return kb_refuse_stride(name, rank, shape, strides, axis, nested);
      *input = strides[axis];
    }
    input = NULL;
    if (__builtin_mul_overflow(strides[axis], shape[axis], &nested)) return kb_refuse("%s", KB_OVERFLOW);
  }
  return CUDA_SUCCESS;
}
