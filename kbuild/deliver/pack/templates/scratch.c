/* Answers NAME_scratch. A query with no pointers at all does not say which optional buffers the call
 * will have, so it gets the most that any choice of them needs. */
static CUresult kb_query_scratch(kb_call* call, const kb_planner* planners, int variant, int optional_count,
                                 size_t* bytes) {
  if (!bytes) return kb_refuse("`scratch_bytes` is null");
  unsigned choices = 1u << KB_MIN(optional_count, KB_MOST_ASSUMED);
  for (int i = 0; i < call->address_count; ++i)
    if (call->addresses[i]) choices = 1;
  CUresult status = CUDA_SUCCESS;
  size_t needed = 0, most = 0;
  int has_answer = 0;
  call->scratch_needed = &needed;
  for (call->assumed_given = 0; call->assumed_given < choices; ++call->assumed_given) {
    call->is_planned = 0;
    status = kb_dispatch(call, planners, variant);
    if (status) continue;
    has_answer = 1;
    most = KB_MAX(most, needed);
  }
  if (!has_answer) return status;
  *bytes = most;
  return CUDA_SUCCESS;
}
