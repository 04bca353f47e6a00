"""The GPU. pycuda holds the context, memory, stream and events, and the runtime launches."""
