// Times CUB's radix sort on the input of the case `sort_pairs` of `cargo bench --bench kernels`:
// 100M random 64-bit keys, with 32-bit row ids. It needs the CUDA toolkit.
//
//   nvcc -O3 -arch=native benches/cub_sort.cu -o cub_sort && ./cub_sort
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cub/device/device_radix_sort.cuh>
#include <numeric>
#include <random>
#include <vector>

constexpr int ROWS = 100'000'000, RUNS = 9;

template <class T>
T* on_device(const std::vector<T>& values) {
  T* copy = nullptr;
  cudaMalloc(&copy, values.size() * sizeof(T));
  cudaMemcpy(copy, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice);
  return copy;
}

int main() {
  std::vector<uint64_t> keys(ROWS);
  std::vector<uint32_t> ids(ROWS);
  std::generate(keys.begin(), keys.end(), std::mt19937_64(1));
  std::iota(ids.begin(), ids.end(), 0);
  uint64_t *in_keys = on_device(keys), *out_keys = on_device(keys);
  uint32_t *in_ids = on_device(ids), *out_ids = on_device(ids);

  void* scratch = nullptr;
  size_t bytes = 0;
  const auto sort = [&] {
    cub::DeviceRadixSort::SortPairs(scratch, bytes, in_keys, out_keys, in_ids, out_ids, ROWS);
    return cudaDeviceSynchronize();
  };
  // With no scratch memory, it only says how much it needs.
  sort();
  cudaMalloc(&scratch, bytes);
  const cudaError_t status = sort();
  cudaMemcpy(keys.data(), out_keys, ROWS * sizeof keys[0], cudaMemcpyDeviceToHost);
  if (status != cudaSuccess || !std::is_sorted(keys.begin(), keys.end())) {
    std::fprintf(stderr, "the keys were not sorted: %s\n", cudaGetErrorString(status));
    return 1;
  }
  std::vector<std::chrono::duration<double, std::milli>> times;
  for (int run = 0; run < RUNS; run++) {
    const auto start = std::chrono::steady_clock::now();
    sort();
    times.push_back(std::chrono::steady_clock::now() - start);
  }
  std::sort(times.begin(), times.end());
  std::printf("sort_pairs,cub,%.3f\n", times[RUNS / 2].count());
}
