// A kernel, and a clone of it that counts how long its loop runs. See docs/user-guide/plugins.md.
#include <hip/hip_runtime.h>

#include <algorithm>
#include <cstdio>

__device__ unsigned count_steps(unsigned number)
{
    unsigned steps = 0;
    for (; number != 1; steps++)
        number = number % 2 ? 3 * number + 1 : number / 2;
    return steps;
}

extern "C" __global__ void collatz(unsigned *steps, unsigned count)
{
    unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index < count)
        steps[index] = count_steps(index + 1);
}

// The program never launches this. It has the kernel's arguments, and then the probe buffer.
extern "C" __global__ void __amd_crk_collatzPv(unsigned *steps, unsigned count, unsigned long long *bins)
{
    unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index < count) {
        steps[index] = count_steps(index + 1);
        atomicAdd(&bins[steps[index] / 20], 1ull);
    }
}

int main()
{
    constexpr unsigned count = 1000;
    unsigned steps[count], *device_steps;
    if (hipMalloc(&device_steps, sizeof steps) != hipSuccess)
        return fputs("no GPU\n", stderr), 1;
    collatz<<<(count + 255) / 256, 256>>>(device_steps, count);
    if (hipMemcpy(steps, device_steps, sizeof steps, hipMemcpyDeviceToHost) != hipSuccess)
        return fputs("the kernel failed\n", stderr), 1;
    const unsigned *longest = std::max_element(steps, steps + count);
    printf("%td takes %u steps\n", longest - steps + 1, *longest);
}
