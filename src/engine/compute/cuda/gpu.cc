#include "engine/compute/cuda/gpu.h"

#include <cstdlib>

#include "core/base/log.h"

namespace miser::compute::cuda {
namespace {

constexpr int64_t kBlasRoom = 32 << 20;  // what cuBLAS asks for on Hopper
constexpr int kOldestMajor = 8;

Error failed_call(std::string_view call, const char* cause) {
  return failure(ErrorKind::unavailable, "CUDA: {} failed: {}", call.substr(0, call.find('(')), cause);
}

}  // namespace

Status checked(cudaError_t status, std::string_view call) {
  return status == cudaSuccess ? Status() : failed_call(call, cudaGetErrorString(status));
}

Status checked(cublasStatus_t status, std::string_view call) {
  return status == CUBLAS_STATUS_SUCCESS ? Status() : failed_call(call, cublasGetStatusString(status));
}

void note(const Status& status) {
  if (!status.ok()) base::log_line(status.error().message);
}

void exit_unless(const Status& status) {
  if (status.ok()) return;
  base::log("{}; only a new process can use the GPU again", status.error().message);
  std::_Exit(1);
}

Result<Event> create_event() {
  cudaEvent_t event = nullptr;
  MISER_CUDA(cudaEventCreate(&event));
  return Event(event);
}

Result<double> seconds_between(const Event& first, const Event& second) {
  float ms = 0;
  MISER_CUDA(cudaEventElapsedTime(&ms, first.get(), second.get()));
  return ms / 1e3;
}

Result<Gpu> Gpu::open() {
  Gpu device;
  if (const cudaError_t status = cudaGetDeviceProperties(&device.properties_, 0); status != cudaSuccess)
    return failure(ErrorKind::unavailable, "CUDA finds no GPU that it can use: {}", cudaGetErrorString(status));
  if (const cudaDeviceProp& found = device.properties_; found.major < kOldestMajor) {
    return failure(ErrorKind::unavailable, "the CUDA back end needs compute capability {}.0, but the {} has {}.{}",
                   kOldestMajor, found.name, found.major, found.minor);
  }
  for (auto* const owner : {&device.stream_, &device.transfers_}) {
    cudaStream_t stream = nullptr;
    MISER_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    owner->reset(stream);
  }
  cublasHandle_t blas = nullptr;
  MISER_CUDA(cublasCreate(&blas));
  device.blas_.reset(blas);
  // Setting the stream resets the workspace, and without one of its own cuBLAS would allocate inside a graph.
  MISER_CUDA(cublasSetStream(blas, device.stream()));
  MISER_TRY(device.blas_room_.reserve(kBlasRoom));
  MISER_CUDA(cublasSetWorkspace(blas, device.blas_room_.data(), kBlasRoom));
  return device;
}

Status Gpu::wait() const {
  MISER_CUDA(cudaStreamSynchronize(stream()));
  return {};
}

Status Gpu::upload(void* to, const void* from, int64_t bytes) const {
  MISER_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream()));
  return wait();
}

Status Gpu::download(void* to, const void* from, int64_t bytes) const {
  MISER_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream()));
  return wait();
}

Status Gpu::transfer(void* to, const void* from, int64_t bytes, cudaMemcpyKind direction) const {
  MISER_CUDA(cudaMemcpyAsync(to, from, bytes, direction, transfers_.get()));
  MISER_CUDA(cudaStreamSynchronize(transfers_.get()));
  return {};
}

Status Gpu::copy(void* to, const void* from, int64_t bytes) const {
  MISER_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream()));
  return {};
}

Status Gpu::multiply(const Product& product) const {
  const float one = 1;
  const float kept = product.adds ? 1 : 0;
  const cudaDataType type = product.is_f16 ? CUDA_R_16F : CUDA_R_16BF;
  // cuBLAS is column-major, so it sees each of these transposed.
  MISER_CUDA(cublasGemmEx(blas_.get(), CUBLAS_OP_T, CUBLAS_OP_N, product.outputs, product.tokens, product.columns, &one,
                          product.weights, type, product.weights_stride, product.in, type, product.in_stride, &kept,
                          product.out, CUDA_R_32F, product.out_stride, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  return {};
}

}  // namespace miser::compute::cuda
