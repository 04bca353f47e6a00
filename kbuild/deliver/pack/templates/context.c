/* Finds the context that a call belongs in, and makes it current for just that call. */

static int kb_is_default_stream(CUstream stream) {
  return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

/* Sets the call's device to that of its first buffer in device memory, or else to device 0, as the
 * runtime API would. `owner` stays null for memory that is in no context, such as a pool's. */
static CUresult kb_locate_buffers(kb_call* call, CUcontext* owner) {
  CUpointer_attribute keys[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_CONTEXT,
                                CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  KB_DRIVER(cuInit, 0);
  for (int i = 0; i < call->address_count; ++i) {
    unsigned type = 0;
    CUcontext context = NULL;
    int ordinal = 0;
    void* answers[] = {&type, &context, &ordinal};
    if (!call->addresses[i]) continue;
    KB_DRIVER(cuPointerGetAttributes, 3, keys, answers, (CUdeviceptr)call->addresses[i]);
    if (type != CU_MEMORYTYPE_DEVICE) continue;
    *owner = context;
    KB_DRIVER(cuDeviceGet, &call->device, ordinal);
    return CUDA_SUCCESS;
  }
  KB_DRIVER(cuDeviceGet, &call->device, 0);
  return CUDA_SUCCESS;
}

/* The library holds a reference only if it had to start the context, whose work must outlive the
 * call. Nothing is remembered, since cudaDeviceReset may stop the context between calls. */
static CUresult kb_primary_context(CUdevice device, CUcontext* context) {
  unsigned flags;
  int was_active;
  KB_DRIVER(cuDevicePrimaryCtxGetState, device, &flags, &was_active);
  KB_DRIVER(cuDevicePrimaryCtxRetain, context, device);
  if (was_active) KB_DRIVER(cuDevicePrimaryCtxRelease, device);
  return CUDA_SUCCESS;
}

static CUresult kb_run_in(CUcontext context, kb_call* call, const kb_planner* planners, int variant) {
  KB_DRIVER(cuCtxPushCurrent, context);
  CUresult status = kb_checked("cuCtxGetDevice", cuCtxGetDevice(&call->device));
  if (!status) status = kb_choose_and_run(call, planners, variant);
  cuCtxPopCurrent(&context);
  return status;
}

/* The context is the stream's. A default stream has the thread's, or if there is none, the buffers'. */
static CUresult kb_dispatch(kb_call* call, const kb_planner* planners, int variant) {
  CUcontext context = NULL, current = NULL;
  if (!kb_is_default_stream(call->stream)) {
    KB_DRIVER(cuStreamGetCtx, call->stream, &context);
    KB_DRIVER(cuCtxGetCurrent, &current);
    if (context != current) return kb_run_in(context, call, planners, variant);
  }
  if (cuCtxGetDevice(&call->device) == CUDA_SUCCESS) return kb_choose_and_run(call, planners, variant);
  KB_TRY(kb_locate_buffers(call, &context));
  if (call->scratch_needed) return kb_choose_and_run(call, planners, variant); /* it needs no context */
  if (!context) KB_TRY(kb_primary_context(call->device, &context));
  return kb_run_in(context, call, planners, variant);
}
