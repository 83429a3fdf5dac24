/* Lets a test control the GPU of `aqlhook run --virtual-gpu`. For C and C++; link nothing but -ldl. */
#ifndef AQLHOOK_VIRTUAL_GPU_H
#define AQLHOOK_VIRTUAL_GPU_H

#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

/* A packet on a hardware queue. It and its name are valid until the callback returns. */
typedef struct aqlhook_gpu_packet {
    uint8_t bytes[64];
    const void *queue; /* the hardware queue's hsa_queue_t */
    uint64_t queue_id;
    uint64_t packet_id;
    const char *kernel_name; /* a launched kernel's symbol without ".kd", or NULL */
    void *arguments;         /* a launched kernel's arguments, or NULL */
} aqlhook_gpu_packet;

/* Runs on the GPU's thread, or on the one that calls `step`, and blocks that thread's queues.
 * It may call the functions below except `step`. It must not wait for the GPU or destroy a queue. */
typedef void (*aqlhook_gpu_callback)(const aqlhook_gpu_packet *packet, void *data);

/* Queues are identified by hsa_queue_t::id, which a shadow queue shares with its hardware queue.
 * Each function returns -1 if there is no such queue or the GPU cannot start. */
typedef struct aqlhook_virtual_gpu {
    size_t size; /* of this struct; later versions only append fields */

    /* Calls `function` as the kernel's body, just before each later launch completes. NULL unbinds it.
     * `name` is the symbol, or a C++ name without parameters: "scale", "blas::gemm<float>" or
     * "blas::gemm". */
    int (*bind)(const char *name, aqlhook_gpu_callback function, void *data);

    /* Calls `observer` for each packet as it starts, in queue order. NULL removes the observer, but
     * does not wait for a call that is in progress. */
    int (*observe)(aqlhook_gpu_callback observer, void *data);

    /* From the return of `pause` to `resume`, only `step` advances the queue. */
    int (*pause)(uint64_t queue_id);
    int (*resume)(uint64_t queue_id);

    /* Runs the queue on this thread until `limit` packets have completed or no more can, and
     * returns the number of completed packets. */
    int64_t (*step)(uint64_t queue_id, uint64_t limit);
} aqlhook_virtual_gpu;

/* NULL unless the program runs on the virtual GPU. */
static inline const aqlhook_virtual_gpu *aqlhook_virtual_gpu_find(void)
{
    return (const aqlhook_virtual_gpu *)dlsym(dlopen(NULL, RTLD_LAZY), "aqlhook_virtual_gpu_control");
}

#endif
