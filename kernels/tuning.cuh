// Every tuning number, for the kernels and for the host code that launches them, which reads this
// file when it is built: keep to the form `constexpr int NAME = 123;`. All were chosen on an H100.
#pragma once

// The bytes of input that a thread loads before it uses the first, and the most rows they may be.
constexpr int BYTES_IN_FLIGHT = 64;
constexpr int ROWS_IN_FLIGHT = 8;
