/* Checks a call's buffers, and finds memory for its scratch. */

typedef struct {
  const char* name;
  CUdeviceptr address;
  int64_t bytes;
  int element_bytes, is_scratch, is_cleared;
} kb_buffer;

/* Allocating and freeing use the relaxed mode, since another thread's capture would forbid them. */
static CUresult kb_allocate_scratch(kb_call* call, size_t bytes, kb_buffer* buffers) {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  CUdeviceptr address;
  KB_DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
  const CUresult status = cuMemAllocAsync(&address, bytes, call->stream);
  cuThreadExchangeStreamCaptureMode(&mode);
  if (status) return kb_checked("cuMemAllocAsync", status);
  call->allocated = address;
  for (kb_buffer* buffer = buffers; buffer->name; ++buffer)
    if (buffer->is_scratch) buffer->address += address - call->scratch;
  return CUDA_SUCCESS;
}

/* Returns the call's own `status` if that is a failure. */
static CUresult kb_free_scratch(const kb_call* call, CUresult status) {
  if (!call->allocated) return status;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  cuThreadExchangeStreamCaptureMode(&mode);
  const CUresult freed = cuMemFreeAsync(call->allocated, call->stream);
  cuThreadExchangeStreamCaptureMode(&mode);
  return status ? status : kb_checked("cuMemFreeAsync", freed);
}

/* Gives the scratch buffers their addresses, and checks those of the others. */
static CUresult kb_place_buffers(kb_call* call, kb_buffer* buffers) {
  size_t end = 0;
  call->is_planned = 1;
  for (kb_buffer* buffer = buffers; buffer->name; ++buffer) {
    if (buffer->is_scratch) {
      buffer->address = call->scratch + end;
      end += ((size_t)buffer->bytes + KB_ALIGNMENT - 1) / KB_ALIGNMENT * KB_ALIGNMENT;
    } else if (buffer->address % buffer->element_bytes) {
      return kb_refuse("`%s` is off the %d-byte alignment of its elements", buffer->name,
                       buffer->element_bytes);
    } else if (buffer->bytes && !buffer->address && !call->scratch_needed) {
      return kb_refuse("`%s` is null", buffer->name);
    }
  }
  if (call->scratch_needed) {
    *call->scratch_needed = end;
    return CUDA_SUCCESS;
  }
  const int is_too_small = end > call->scratch_bytes || !call->scratch;
  if (!end || (!is_too_small && call->scratch % KB_ALIGNMENT == 0)) return CUDA_SUCCESS;
  if (call->may_allocate) return kb_allocate_scratch(call, end, buffers);
  if (is_too_small) return kb_refuse("`scratch` is too small: this call needs %zu bytes", end);
  return kb_refuse("`scratch` is not aligned to 256 bytes");
}
