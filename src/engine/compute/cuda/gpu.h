#pragma once

#include <cublas_v2.h>
#include <cuda_runtime.h>

#include <memory>
#include <string_view>

#include "core/base/result.h"

// Owners of what CUDA hands out, and the checking of its calls.
namespace miser::compute::cuda {

// `call` may be the call's whole text. Only its name is kept.
Status checked(cudaError_t status, std::string_view call);
Status checked(cublasStatus_t status, std::string_view call);
#define MISER_CUDA(...) MISER_TRY(::miser::compute::cuda::checked((__VA_ARGS__), #__VA_ARGS__))

// For a failure within a step. CUDA's context is then unusable, and only a new process gets another.
void exit_unless(const Status& status);

// Logs a failure.
void note(const Status& status);

template <auto kRelease>
struct Releaser {
  void operator()(auto* handle) const { note(checked(kRelease(handle), "releasing a resource")); }
};
template <class Handle, auto kRelease>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releaser<kRelease>>;

using Event = Owned<cudaEvent_t, cudaEventDestroy>;
Result<Event> create_event();
Result<double> seconds_between(const Event& first, const Event& second);

// Bytes on the device, or pinned ones on the host.
template <auto kAllocate, auto kRelease>
class Bytes {
 public:
  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(data_.get());
  }
  int64_t size() const { return size_; }

  // Growing loses the contents and changes the address.
  Status reserve(int64_t bytes) {
    if (bytes <= size_) return {};
    data_.reset();
    size_ = 0;
    void* data = nullptr;
    MISER_TRY(checked(kAllocate(&data, bytes), fmt::format("allocating {} MiB", (bytes + (1 << 20) - 1) >> 20)));
    data_.reset(data);
    size_ = bytes;
    return {};
  }

 private:
  Owned<void*, kRelease> data_;
  int64_t size_ = 0;
};

using Allocate = cudaError_t (*)(void**, size_t);
using Memory = Bytes<static_cast<Allocate>(cudaMalloc), cudaFree>;
using PinnedMemory = Bytes<static_cast<Allocate>(cudaMallocHost), cudaFreeHost>;

// out[token][output] = weights[output] . in[token], plus out if `adds`. Strides count elements.
struct Product {
  bool is_f16 = false;  // else bf16
  int outputs = 0;
  int tokens = 0;
  int columns = 0;
  const void* weights = nullptr;
  int weights_stride = 0;
  const void* in = nullptr;
  int in_stride = 0;
  float* out = nullptr;
  int out_stride = 0;
  bool adds = false;
};

// A GPU, and one stream of work on it.
class Gpu {
 public:
  static Result<Gpu> open();

  const cudaDeviceProp& properties() const { return properties_; }
  cudaStream_t stream() const { return stream_.get(); }

  Status wait() const;
  // These wait for the copy.
  Status upload(void* to, const void* from, int64_t bytes) const;
  Status download(void* to, const void* from, int64_t bytes) const;
  // The same on a stream of its own, so that it neither waits for a step nor holds one up.
  Status transfer(void* to, const void* from, int64_t bytes, cudaMemcpyKind direction) const;

  // These are only enqueued.
  Status copy(void* to, const void* from, int64_t bytes) const;
  Status multiply(const Product& product) const;

 private:
  cudaDeviceProp properties_ = {};
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  Owned<cudaStream_t, cudaStreamDestroy> transfers_;
  Memory blas_room_;
  Owned<cublasHandle_t, cublasDestroy> blas_;
};

}  // namespace miser::compute::cuda
