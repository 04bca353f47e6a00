"""The CPU device's emulator: it translates PTX to C++, and runs that on the code in machine/."""
