"""PTX on the CPU: parse it, translate it to C++, and run that over the runtime in runtime/."""
