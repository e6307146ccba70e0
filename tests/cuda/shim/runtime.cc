#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <utility>

#include "stream.h"

struct ShimEvent {
  std::optional<std::chrono::steady_clock::time_point> time;
};

namespace miser::shim {
namespace {

struct Allocation {
  size_t bytes;
  bool on_device;
  char* mapping;
  size_t mapped;
};

std::map<const char*, Allocation, std::greater<>> allocations;
size_t device_bytes = 0;

// It is full of NaNs, and ends at most 15 bytes before a page that faults.
cudaError_t allocate(void** data, size_t bytes, bool on_device) {
  if (on_device && device_bytes + bytes > kDeviceBytes) return cudaErrorMemoryAllocation;
  const auto page = static_cast<size_t>(getpagesize());
  const size_t usable = (bytes + page - 1) / page * page;
  auto* const mapping =
      static_cast<char*>(mmap(nullptr, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (mapping == MAP_FAILED || mprotect(mapping + page, usable, PROT_READ | PROT_WRITE) != 0)
    return cudaErrorMemoryAllocation;
  char* const start = mapping + page + (usable - bytes) / 16 * 16;
  // The largest is cuBLAS's workspace, which nothing here reads.
  std::memset(mapping + page, 0xff, std::min<size_t>(usable, 4 << 20));
  allocations[start] = {bytes, on_device, mapping, usable + 2 * page};
  device_bytes += on_device ? bytes : 0;
  ++live_handles;
  *data = start;
  return cudaSuccess;
}

cudaError_t deallocate(void* data, bool on_device) {
  const std::scoped_lock lock(mutex);
  const auto found = allocations.find(static_cast<char*>(data));
  if (found == allocations.end() || found->second.on_device != on_device) return cudaErrorInvalidValue;
  munmap(found->second.mapping, found->second.mapped);
  device_bytes -= on_device ? found->second.bytes : 0;
  --live_handles;
  allocations.erase(found);
  return cudaSuccess;
}

bool lies_in(const void* data, size_t bytes, bool on_device) {
  const auto* const start = static_cast<const char*>(data);
  const auto found = allocations.lower_bound(start);
  return found != allocations.end() && found->second.on_device == on_device &&
         start + bytes <= found->first + found->second.bytes;
}

}  // namespace

bool is_on_device(const void* data, size_t bytes) { return lies_in(data, bytes, true); }

cudaError_t launch(const cudaLaunchConfig_t& config, std::function<void()> thread) {
  MISER_SHIM_CALL(cudaErrorUnknown);
  const auto [x, y, z] = config.gridDim;
  const unsigned threads = config.blockDim.x;
  if (std::min({x, y, z, threads}) == 0 || x > INT32_MAX || std::max(y, z) > 65535 || threads > 1024 ||
      threads % kWarp != 0 || config.dynamicSmemBytes > kMostSharedBytes) {
    return cudaErrorInvalidValue;
  }
  config.stream->add([=] { run_grid(config.gridDim, threads, config.dynamicSmemBytes, thread); });
  return cudaSuccess;
}

}  // namespace miser::shim

namespace shim = miser::shim;

const char* cudaGetErrorString(cudaError_t error) {
  return std::array{"no error", "invalid argument", "out of memory", "unknown error"}.at(error);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  MISER_SHIM_CALL(cudaErrorUnknown);
  *properties = {"host shim", 9, 0, 3, 1 << 16};
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  MISER_SHIM_CALL(cudaErrorUnknown);
  *total = shim::kDeviceBytes;
  *free = *total - shim::device_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  MISER_SHIM_CALL(cudaErrorMemoryAllocation);
  return shim::allocate(data, bytes, true);
}

cudaError_t cudaMallocHost(void** data, size_t bytes) {
  MISER_SHIM_CALL(cudaErrorMemoryAllocation);
  return shim::allocate(data, bytes, false);
}

cudaError_t cudaFree(void* data) { return shim::deallocate(data, true); }
cudaError_t cudaFreeHost(void* data) { return shim::deallocate(data, false); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  MISER_SHIM_CALL(cudaErrorUnknown);
  if (shim::is_on_device(to, bytes) != (kind != cudaMemcpyDeviceToHost) ||
      shim::is_on_device(from, bytes) != (kind != cudaMemcpyHostToDevice)) {
    return cudaErrorInvalidValue;
  }
  if (kind == cudaMemcpyDeviceToHost) shim::calls.bytes_to_host += static_cast<int64_t>(bytes);
  stream->add([=] { std::memcpy(to, from, bytes); });
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  MISER_SHIM_CALL(cudaErrorUnknown);
  *stream = shim::create<ShimStream>();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  MISER_SHIM_CALL(cudaErrorUnknown);
  if (stream->capturing) return cudaErrorInvalidValue;
  for (const auto& work : std::exchange(stream->pending.work, {})) work();
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  MISER_SHIM_CALL(cudaErrorUnknown);
  if (stream->capturing) return cudaErrorInvalidValue;
  stream->capturing.emplace();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  MISER_SHIM_CALL(cudaErrorUnknown);
  if (!stream->capturing) return cudaErrorInvalidValue;
  *graph = shim::create<ShimGraph>(*std::exchange(stream->capturing, std::nullopt));
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long /*flags*/) {
  MISER_SHIM_CALL(cudaErrorUnknown);
  *ready = shim::create<ShimGraph>(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t /*graph*/, cudaStream_t stream) {
  MISER_SHIM_CALL(cudaErrorUnknown);
  return stream->capturing ? cudaErrorInvalidValue : cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  MISER_SHIM_CALL(cudaErrorUnknown);
  for (const auto& work : graph->work) stream->add(work);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  MISER_SHIM_CALL(cudaErrorUnknown);
  *event = shim::create<ShimEvent>();
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  MISER_SHIM_CALL(cudaErrorUnknown);
  event->time.reset();
  stream->add([=] { event->time = std::chrono::steady_clock::now(); });
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t first, cudaEvent_t second) {
  MISER_SHIM_CALL(cudaErrorUnknown);
  if (!first->time || !second->time) return cudaErrorInvalidValue;
  *ms = std::chrono::duration<float, std::milli>(*second->time - *first->time).count();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return shim::release(stream), cudaSuccess; }
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return shim::release(graph), cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return shim::release(graph), cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return shim::release(event), cudaSuccess; }
