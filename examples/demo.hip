// A small transformer that decodes eight tokens. One stream runs the layers, and a second
// prepares each next layer's weights meanwhile. demo.aqlcap is its capture; docs/user-guide/capture.md has
// the commands.
//
// The virtual GPU runs no GPU code, so the kernels are empty, and a host function busy-waits for a
// synthetic duration in place of each.
#include <hip/hip_runtime.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "aqlhook_virtual_gpu.h"

#define CHECK(call) \
    if (hipError_t error = (call)) { \
        std::fprintf(stderr, "%s: %s\n", #call, hipGetErrorString(error)); \
        std::exit(1); \
    }

template <int Rows, int Columns>
__global__ void gemm(float *c, const float *a, const float *b, int m, int n, int k) {}
__global__ void flash_attention(float *out, const float *qkv, int length, float scale) {}
__global__ void rms_norm(float *out, const float *in, int width, float epsilon) {}
__global__ void silu(float *values, int count) {}
__global__ void dequantize(float *out, const char *in, int count) {}

constexpr int TOKENS = 8, LAYERS = 3, WIDTH = 1024, WEIGHTS = WIDTH * WIDTH;

static void set_kernel_duration(const char *kernel, long microseconds)
{
    if (const aqlhook_virtual_gpu *gpu = aqlhook_virtual_gpu_find())
        gpu->bind(kernel, [](const aqlhook_gpu_packet *, void *microseconds) {
            using Clock = std::chrono::steady_clock;
            auto end = Clock::now() + std::chrono::microseconds((long)microseconds);
            while (Clock::now() < end) {}
        }, (void *)microseconds);
}

int main()
{
    float *state, *scratch, *weights[2];
    char *packed;
    hipStream_t compute, prefetch;
    hipEvent_t ready, used[2];
    for (float **buffer : {&state, &scratch, &weights[0], &weights[1]})
        CHECK(hipMalloc(buffer, WEIGHTS * sizeof(float)));
    CHECK(hipMalloc(&packed, LAYERS * WEIGHTS));
    for (hipStream_t *stream : {&compute, &prefetch})
        CHECK(hipStreamCreateWithFlags(stream, hipStreamNonBlocking));
    for (hipEvent_t *event : {&ready, &used[0], &used[1]})
        CHECK(hipEventCreateWithFlags(event, hipEventDisableTiming));
    set_kernel_duration("gemm<128, 128>", 420);
    set_kernel_duration("gemm<64, 256>", 260);
    set_kernel_duration("flash_attention", 310);
    set_kernel_duration("dequantize", 90);
    set_kernel_duration("rms_norm", 18);
    set_kernel_duration("silu", 9);

    for (int token = 0, buffer_index = 0; token < TOKENS; token++) {
        for (int layer = 0; layer < LAYERS; layer++, buffer_index ^= 1) {
            CHECK(hipStreamWaitEvent(prefetch, used[buffer_index], 0));
            dequantize<<<WEIGHTS / 256, 256, 0, prefetch>>>(weights[buffer_index], packed + layer * WEIGHTS, WEIGHTS);
            CHECK(hipEventRecord(ready, prefetch));

            rms_norm<<<1, WIDTH, 0, compute>>>(scratch, state, WIDTH, 1e-6f);
            CHECK(hipStreamWaitEvent(compute, ready, 0));
            gemm<64, 256><<<dim3(12, 1), 256, 16384, compute>>>(state, scratch, weights[buffer_index], 1, 3 * WIDTH, WIDTH);
            flash_attention<<<16, 256, 32768, compute>>>(scratch, state, 512 + token, 0.125f);
            gemm<128, 128><<<dim3(32, 1), 256, 32768, compute>>>(state, scratch, weights[buffer_index], 1, 4 * WIDTH, WIDTH);
            silu<<<16, 256, 0, compute>>>(state, 4 * WIDTH);
            CHECK(hipEventRecord(used[buffer_index], compute));
        }
        CHECK(hipStreamSynchronize(compute));
    }
}
