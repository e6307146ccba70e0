#include <cublas_v2.h>

#include "core/base/half.h"
#include "stream.h"

struct ShimBlas {
  cudaStream_t stream = nullptr;
  bool has_workspace = false;
};

namespace {

// A column-major operand of which the product uses `count` vectors of `length`.
struct Operand {
  const void* data;
  cudaDataType type;
  int stride;
  bool lies_in_columns;
  int count, length;

  bool is_valid() const {
    const size_t rows = lies_in_columns ? length : count;
    const size_t columns = lies_in_columns ? count : length;
    return static_cast<size_t>(stride) >= rows &&
           miser::shim::is_on_device(data, ((columns - 1) * stride + rows) * (type == CUDA_R_32F ? 4 : 2));
  }

  float at(size_t vector, size_t index) const {
    const uint16_t bits =
        static_cast<const uint16_t*>(data)[lies_in_columns ? vector * stride + index : index * stride + vector];
    return type == CUDA_R_16F ? miser::base::f16_to_float(bits) : miser::base::bf16_to_float(bits);
  }
};

void multiply_operands(const Operand& a, const Operand& b, float alpha, float beta, float* c, size_t ldc) {
  const size_t n = b.count;
  std::vector<float> right(b.length * n);
  for (size_t i = 0; i < right.size(); ++i) right[i] = b.at(i % n, i / n);
  for (int i = 0; i < a.count; ++i) {
    std::vector<float> sums(n);
    for (int k = 0; k < a.length; ++k) {
      const float left = a.at(i, k);
      for (size_t j = 0; j < n; ++j) sums[j] += left * right[k * n + j];
    }
    for (size_t j = 0; j < n; ++j) c[i + j * ldc] = alpha * sums[j] + (beta == 0 ? 0 : beta * c[i + j * ldc]);
  }
}

}  // namespace

const char* cublasGetStatusString(cublasStatus_t status) {
  return std::array{"success", "an unsupported value", "an internal operation failed"}.at(status);
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  MISER_SHIM_CALL(CUBLAS_STATUS_INTERNAL_ERROR);
  *handle = miser::shim::create<ShimBlas>();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) { return miser::shim::release(handle), CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  MISER_SHIM_CALL(CUBLAS_STATUS_INTERNAL_ERROR);
  *handle = {stream, false};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* data, size_t bytes) {
  MISER_SHIM_CALL(CUBLAS_STATUS_INTERNAL_ERROR);
  handle->has_workspace = miser::shim::is_on_device(data, bytes);
  return handle->has_workspace ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_form, cublasOperation_t b_form, int m, int n,
                            int k, const void* alpha, const void* a, cudaDataType a_type, int lda, const void* b,
                            cudaDataType b_type, int ldb, const void* beta, void* c, cudaDataType c_type, int ldc,
                            cublasComputeType_t /*compute*/, cublasGemmAlgo_t /*algorithm*/) {
  MISER_SHIM_CALL(CUBLAS_STATUS_INTERNAL_ERROR);
  const Operand left = {a, a_type, lda, a_form == CUBLAS_OP_T, m, k};
  const Operand right = {b, b_type, ldb, b_form == CUBLAS_OP_N, n, k};
  if (std::min({m, n, k}) < 1 || a_type != b_type || a_type == CUDA_R_32F || c_type != CUDA_R_32F || !left.is_valid() ||
      !right.is_valid() || !Operand{c, c_type, ldc, true, n, m}.is_valid() || !handle->has_workspace) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  handle->stream->add([=, scale = *static_cast<const float*>(alpha), kept = *static_cast<const float*>(beta)] {
    multiply_operands(left, right, scale, kept, static_cast<float*>(c), ldc);
  });
  return CUBLAS_STATUS_SUCCESS;
}
