/* Write an aqlhook plugin in C99 or C++17, or later, with gcc or clang. Link nothing:
 *
 *     cc -shared -fPIC -fvisibility=hidden plugin.c -o libplugin.so
 *
 * First come the types and tables, then the helpers that a plugin calls, then the export macros.
 * A name that ends in an underscore is private to this header. */
#ifndef AQLHOOK_H
#define AQLHOOK_H

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __cplusplus
#include <array>
#include <atomic>
#include <exception>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>
#endif

struct hsa_queue_s; /* hsa_queue_t */
typedef union aqlhook_packet aqlhook_packet;

/* BEGIN GENERATED. To regenerate: AQLHOOK_REGENERATE=1 cargo test --test abi generated */

struct aqlhook_kernel_dispatch;
struct aqlhook_extended_dispatch;
struct aqlhook_agent_dispatch;
struct aqlhook_barrier;
struct aqlhook_barrier_value;
struct aqlhook_pm4_indirect_buffer;
struct aqlhook_kernel_descriptor;
struct aqlhook_option;
struct aqlhook_value;
struct aqlhook_argument;
struct aqlhook_agent;
struct aqlhook_hsa_tables;
struct aqlhook_queue;
struct aqlhook_queue_indices;
struct aqlhook_kernel_metadata;
struct aqlhook_kernel_table;
struct aqlhook_kernel;
struct aqlhook_code_object_table;
struct aqlhook_code_object;
struct aqlhook_code_file;
struct aqlhook_found;
struct aqlhook_opencl_call;
struct aqlhook_host_table;
struct aqlhook_host;
struct aqlhook_note;
struct aqlhook_batch;
struct aqlhook_placement;
struct aqlhook_buffer;
struct aqlhook_completion;
struct aqlhook_gate;
struct aqlhook_bytes;
struct aqlhook_swap;
struct aqlhook_side_kernel;
struct aqlhook_emitter_table;
struct aqlhook_emitter;
struct aqlhook_rewriter;
struct aqlhook_opencl_object;
struct aqlhook_opencl_event;
struct aqlhook_event;
struct aqlhook_reply;
struct aqlhook_plugin;

#define AQLHOOK_PACKET_VENDOR_SPECIFIC 0x0
#define AQLHOOK_PACKET_INVALID 0x1
#define AQLHOOK_PACKET_KERNEL_DISPATCH 0x2
#define AQLHOOK_PACKET_BARRIER_AND 0x3
#define AQLHOOK_PACKET_AGENT_DISPATCH 0x4
#define AQLHOOK_PACKET_BARRIER_OR 0x5
#define AQLHOOK_FORMAT_PM4_INDIRECT_BUFFER 0x1
#define AQLHOOK_FORMAT_BARRIER_VALUE 0x2
#define AQLHOOK_FORMAT_EXTENDED_DISPATCH 0x3
#define AQLHOOK_FORMAT_INTERCEPT_MARKER 0xfe
#define AQLHOOK_CONDITION_EQ 0x0
#define AQLHOOK_CONDITION_NE 0x1
#define AQLHOOK_CONDITION_LT 0x2
#define AQLHOOK_CONDITION_GTE 0x3
#define AQLHOOK_HEADER_BARRIER 0x100
#define AQLHOOK_HEADER_ACQUIRE_AGENT 0x200
#define AQLHOOK_HEADER_ACQUIRE_SYSTEM 0x400
#define AQLHOOK_HEADER_RELEASE_AGENT 0x800
#define AQLHOOK_HEADER_RELEASE_SYSTEM 0x1000

// The maximum size of a callback's data, which is stored inline and aligned to 8.
#define AQLHOOK_MAX_CALLBACK_BYTES 96

// The application has created `queue`.
#define AQLHOOK_EVENT_QUEUE_CREATED 1

// The application has destroyed `queue`. No completion callback for it follows.
#define AQLHOOK_EVENT_QUEUE_DESTROYED 2

// ROCr has created `queue` for its own copies and uploads. Plugins do not see its packets.
#define AQLHOOK_EVENT_RUNTIME_QUEUE_CREATED 3

// Hardware has stopped `queue`; `code` is an `hsa_status_t`. The process may abort next.
#define AQLHOOK_EVENT_QUEUE_ERROR 4

// `agent` faulted on `address`; `code` holds `hsa_amd_memory_fault_reason_t` bits. The
// process may abort next.
#define AQLHOOK_EVENT_MEMORY_FAULT 5

// `code_object` has been loaded. Needs `AQLHOOK_NEEDS_KERNELS`.
#define AQLHOOK_EVENT_CODE_OBJECT_LOADED 6

// `code_object` has been unloaded. Needs `AQLHOOK_NEEDS_KERNELS`.
#define AQLHOOK_EVENT_CODE_OBJECT_UNLOADED 7

// The last `hsa_shut_down` is in progress. The program may start the runtime again.
#define AQLHOOK_EVENT_RUNTIME_SHUT_DOWN 8

// The packet `packet_id` of `queue` needs more scratch memory. In all six scratch events, `code`
// holds `hsa_amd_event_scratch_alloc_flag_t` bits.
#define AQLHOOK_EVENT_SCRATCH_ALLOC_START 9

// ROCr has allocated `bytes` of scratch memory for the packet `packet_id` of `queue`.
#define AQLHOOK_EVENT_SCRATCH_ALLOC_END 10

// The scratch memory of `queue` is about to be freed.
#define AQLHOOK_EVENT_SCRATCH_FREE_START 11

// The scratch memory of `queue` has been freed.
#define AQLHOOK_EVENT_SCRATCH_FREE_END 12

// ROCr is about to reclaim the scratch memory of `queue`.
#define AQLHOOK_EVENT_SCRATCH_RECLAIM_START 13

// ROCr has reclaimed the scratch memory of `queue`.
#define AQLHOOK_EVENT_SCRATCH_RECLAIM_END 14

// The application has permanently stopped `queue` with `hsa_queue_inactivate`.
#define AQLHOOK_EVENT_QUEUE_INACTIVATED 15

// The driver has reset `agent`; `code` holds `hsa_amd_hw_exception_reset_cause_t` bits. No packet
// of its queues completes after this, and the process may abort next.
#define AQLHOOK_EVENT_GPU_RESET 16

// The OpenCL call `opencl->call` has returned `opencl->status`. Needs `AQLHOOK_NEEDS_OPENCL_CALLS`.
#define AQLHOOK_EVENT_OPENCL_RETURNED 32

// `opencl->object` has been created; a memory object has `bytes`. This and the next four need
// `AQLHOOK_NEEDS_OPENCL_EVENTS` for a `cl_event`, and `AQLHOOK_NEEDS_OPENCL_OBJECTS` for any other object.
#define AQLHOOK_EVENT_OPENCL_CREATED 33

// The runtime has freed a context, a command queue or an event; or the application has released
// its last reference to another object.
#define AQLHOOK_EVENT_OPENCL_FREED 34

// A `cl_event` reached `opencl->status` at `time`.
#define AQLHOOK_EVENT_OPENCL_STATUS_CHANGED 35

// A call that builds, compiles or links a program has returned `opencl->status`.
#define AQLHOOK_EVENT_OPENCL_PROGRAM_BUILT 36

// A kernel's `opencl->argument` has been set to `bytes` of `opencl->value`.
#define AQLHOOK_EVENT_OPENCL_ARGUMENT_SET 37

// The maximum kernarg size of a clone, a prologue or an epilogue. Their arguments are allocated
// from the queue's buffers, so a rewriter that swaps adds this to its `buffer_bytes_per_packet`.
#define AQLHOOK_MAX_KERNARG_BYTES (16 << 10)

// An argument of a kind that is unknown to this version.
#define AQLHOOK_ARGUMENT_OTHER 0

// A number or a struct, copied into the arguments.
#define AQLHOOK_ARGUMENT_BY_VALUE 1

// A pointer to global memory.
#define AQLHOOK_ARGUMENT_GLOBAL_BUFFER 2

// An offset into the LDS that the launch adds.
#define AQLHOOK_ARGUMENT_DYNAMIC_SHARED_POINTER 3

// A pointer to a sampler.
#define AQLHOOK_ARGUMENT_SAMPLER 4

// A pointer to an image.
#define AQLHOOK_ARGUMENT_IMAGE 5

// A pointer to an OpenCL pipe.
#define AQLHOOK_ARGUMENT_PIPE 6

// A pointer to an OpenCL device queue.
#define AQLHOOK_ARGUMENT_QUEUE 7

// An argument that the compiler added and the runtime fills in.
#define AQLHOOK_ARGUMENT_HIDDEN 8

// The argument is not a pointer, or the metadata has no address space for it.
#define AQLHOOK_ADDRESS_SPACE_NONE 0

// A work-item's scratch memory.
#define AQLHOOK_ADDRESS_SPACE_PRIVATE 1

// Global memory.
#define AQLHOOK_ADDRESS_SPACE_GLOBAL 2

// Global memory that the kernel only reads.
#define AQLHOOK_ADDRESS_SPACE_CONSTANT 3

// A workgroup's LDS.
#define AQLHOOK_ADDRESS_SPACE_LOCAL 4

// A flat address.
#define AQLHOOK_ADDRESS_SPACE_GENERIC 5

// GDS.
#define AQLHOOK_ADDRESS_SPACE_REGION 6

// A `cl_context`.
#define AQLHOOK_OPENCL_CONTEXT 1

// A `cl_command_queue`.
#define AQLHOOK_OPENCL_COMMAND_QUEUE 2

// A `cl_event`.
#define AQLHOOK_OPENCL_EVENT 3

// A `cl_mem`.
#define AQLHOOK_OPENCL_MEMORY 4

// A `cl_sampler`.
#define AQLHOOK_OPENCL_SAMPLER 5

// A `cl_program`.
#define AQLHOOK_OPENCL_PROGRAM 6

// A `cl_kernel`.
#define AQLHOOK_OPENCL_KERNEL 7

// The version of this interface. It is incremented whenever a field or a constant is added.
#define AQLHOOK_INTERFACE_VERSION 2

// The plugin writes to the file that its `out` option names, or to stderr.
#define AQLHOOK_NEEDS_OUTPUT 1

// Dispatches carry their kernels, and code objects raise events.
#define AQLHOOK_NEEDS_KERNELS 2

// The plugin uses completions, gates or buffers.
#define AQLHOOK_NEEDS_COMPLETION 4

// Packets carry the thread and the time of their doorbells.
#define AQLHOOK_NEEDS_ORIGIN 8

// OpenCL calls raise events, and the host's `opencl_call` finds the call that caused a dispatch.
#define AQLHOOK_NEEDS_OPENCL_CALLS 16

// OpenCL's objects raise events, except `cl_event`s.
#define AQLHOOK_NEEDS_OPENCL_OBJECTS 32

// `cl_event`s raise events. The OpenCL runtime then profiles every command.
#define AQLHOOK_NEEDS_OPENCL_EVENTS 64

// Each packet that has a marker of this plugin, and that has no completion signal, is counted for
// the host's `incomplete_count`. Such packets of a queue share one signal; no packet is added.
#define AQLHOOK_NEEDS_COMPLETION_COUNT 128

// Any text.
#define AQLHOOK_OPTION_TEXT 0

// An integer.
#define AQLHOOK_OPTION_INTEGER 1

// On or off, read as 1 or 0. The key alone means on.
#define AQLHOOK_OPTION_FLAG 2

// A duration with a unit, read as nanoseconds.
#define AQLHOOK_OPTION_DURATION 3

// A size, with or without a unit, read as bytes.
#define AQLHOOK_OPTION_SIZE 4

// A file path, read as an absolute path.
#define AQLHOOK_OPTION_PATH 5

// A regular expression.
#define AQLHOOK_OPTION_PATTERN 6

// The maximum number of packets and callbacks that a plugin may add to one batch.
#define AQLHOOK_MAX_ADDED_TO_BATCH (1 << 20)

// The limit on a queue's outstanding buffer bytes, at which its next packets are deferred.
#define AQLHOOK_BUFFER_BYTES_PER_QUEUE (64 << 20)

// The maximum number of buffer bytes that a rewriter may allocate for one packet.
#define AQLHOOK_MAX_BUFFER_BYTES_PER_PACKET (1 << 30)

// `hsa_kernel_dispatch_packet_t`.
typedef struct aqlhook_kernel_dispatch {
    // Of type `AQLHOOK_PACKET_KERNEL_DISPATCH`.
    uint16_t header;
    // The low two bits hold the number of dimensions.
    uint16_t setup;
    // Work-items in a workgroup.
    uint16_t workgroup_size[3];
    // Must be zero.
    uint16_t reserved0;
    // Work-items in the grid.
    uint32_t grid_size[3];
    // Scratch bytes for each work-item.
    uint32_t private_segment_size;
    // LDS bytes for each workgroup.
    uint32_t group_segment_size;
    // The address of the kernel's descriptor.
    uint64_t kernel_object;
    // The address of the kernel's arguments.
    uint64_t kernarg_address;
    // HSA requires zero; HIP stores a correlation id here.
    uint64_t reserved2;
    // Decremented when the kernel has finished.
    uint64_t completion_signal;
} aqlhook_kernel_dispatch;

// AMD's dispatch for GPUs that group workgroups into clusters.
typedef struct aqlhook_extended_dispatch {
    // Of type `AQLHOOK_PACKET_VENDOR_SPECIFIC`.
    uint16_t header;
    // `AQLHOOK_FORMAT_EXTENDED_DISPATCH`.
    uint8_t format;
    // The low two bits hold the number of dimensions.
    uint8_t setup;
    // Work-items in a workgroup.
    uint16_t workgroup_size[3];
    // Must be zero.
    uint16_t reserved0;
    // Clusters in the grid's first dimension.
    uint32_t cluster_count_x;
    // Clusters in the grid's second dimension.
    uint16_t cluster_count_y;
    // Clusters in the grid's third dimension.
    uint16_t cluster_count_z;
    // Workgroups in a cluster.
    uint8_t cluster_size[3];
    // A hint for the scheduler.
    uint8_t performance_hint;
    // Scratch bytes for each work-item.
    uint32_t private_segment_size;
    // LDS bytes for each workgroup.
    uint32_t group_segment_size;
    // The address of the kernel's descriptor.
    uint64_t kernel_object;
    // The address of the kernel's arguments.
    uint64_t kernarg_address;
    // The kernel starts once this signal is 0.
    uint64_t dependency_signal;
    // Decremented when the kernel has finished.
    uint64_t completion_signal;
} aqlhook_extended_dispatch;

// `hsa_agent_dispatch_packet_t`.
typedef struct aqlhook_agent_dispatch {
    // Of type `AQLHOOK_PACKET_AGENT_DISPATCH`.
    uint16_t header;
    // The agent-defined number of the function to call.
    uint16_t function;
    // Must be zero.
    uint32_t reserved0;
    // The address at which the result is stored.
    uint64_t return_address;
    // The function's arguments.
    uint64_t arguments[4];
    // Must be zero.
    uint64_t reserved2;
    // Decremented when the function has returned.
    uint64_t completion_signal;
} aqlhook_agent_dispatch;

// `hsa_barrier_and_packet_t` or `hsa_barrier_or_packet_t`; `header` selects the type.
typedef struct aqlhook_barrier {
    // Of type `AQLHOOK_PACKET_BARRIER_AND` or `AQLHOOK_PACKET_BARRIER_OR`.
    uint16_t header;
    // Must be zero.
    uint16_t reserved0;
    // Must be zero.
    uint32_t reserved1;
    // Later packets start once all (barrier-AND) or any (barrier-OR) of these signals have been 0.
    uint64_t dependencies[5];
    // Must be zero.
    uint64_t reserved2;
    // Decremented when the packet completes.
    uint64_t completion_signal;
} aqlhook_barrier;

// `hsa_amd_barrier_value_packet_t`: waits until `(signal & mask) condition value`.
typedef struct aqlhook_barrier_value {
    // Of type `AQLHOOK_PACKET_VENDOR_SPECIFIC`.
    uint16_t header;
    // `AQLHOOK_FORMAT_BARRIER_VALUE`.
    uint8_t format;
    // Must be zero.
    uint8_t reserved0[5];
    // The signal to wait for. If it is 0, the packet does not wait.
    uint64_t signal;
    // The right operand of the comparison.
    int64_t value;
    // The bits of the signal's value that are compared.
    int64_t mask;
    // The comparison operator.
    uint32_t condition;
    // Must be zero.
    uint32_t reserved1[5];
    // Decremented when the packet completes.
    uint64_t completion_signal;
} aqlhook_barrier_value;

// Runs a buffer of PM4 commands, as counter collection and cache invalidation do.
typedef struct aqlhook_pm4_indirect_buffer {
    // Of type `AQLHOOK_PACKET_VENDOR_SPECIFIC`.
    uint16_t header;
    // `AQLHOOK_FORMAT_PM4_INDIRECT_BUFFER`.
    uint8_t format;
    // Must be zero.
    uint8_t reserved0;
    // A PM4 `INDIRECT_BUFFER` command: opcode, address low, address high, size and flags.
    uint32_t jump[4];
    // The 32-bit words of this packet after this field: 10.
    uint32_t words_remaining;
    // Must be zero.
    uint32_t reserved1[8];
    // Decremented when the commands have run.
    uint64_t completion_signal;
} aqlhook_pm4_indirect_buffer;

// The kernel descriptor of code object versions 3 and later.
typedef struct aqlhook_kernel_descriptor {
    // LDS bytes for each workgroup, without the part that a launch adds.
    uint32_t group_segment_fixed_size;
    // Scratch bytes for each work-item, without a dynamic stack.
    uint32_t private_segment_fixed_size;
    // The size of the arguments, hidden ones included. 0 may mean unspecified.
    uint32_t kernarg_size;
    // Must be zero.
    uint8_t reserved0[4];
    // The byte offset from this descriptor to the kernel's first instruction.
    int64_t kernel_code_entry_byte_offset;
    // Must be zero.
    uint8_t reserved1[20];
    // Settings that differ between GPU families.
    uint32_t compute_pgm_rsrc3;
    // Register counts and floating-point modes.
    uint32_t compute_pgm_rsrc1;
    // A wave's initial registers and enabled exceptions.
    uint32_t compute_pgm_rsrc2;
    // The pointers that the kernel receives in registers.
    uint16_t kernel_code_properties;
    // The arguments that the kernel receives in registers.
    uint16_t kernarg_preload;
    // Must be zero.
    uint8_t reserved3[4];
} aqlhook_kernel_descriptor;

// One option that a plugin accepts.
typedef struct aqlhook_option {
    // The key that users type.
    const char *name;
    // One of the `AQLHOOK_OPTION_` constants.
    uint32_t kind;
    // One line of help.
    const char *about;
    // The value when none is given, as a user would type it. May be null.
    const char *default_value;
} aqlhook_option;

// The result of every plugin function: null on success, or an error message, which disables the
// plugin.
typedef const char *aqlhook_failure;

// An option's value, validated against its kind. Valid for as long as the host is.
typedef struct aqlhook_value {
    // The text as given, without quotes. Null if the option was not given and has no default.
    const char *text;
    // The value of a numeric kind; otherwise 0.
    int64_t number;
} aqlhook_value;

// One argument of a kernel. Its strings are UTF-8, never null, and empty where unknown.
typedef struct aqlhook_argument {
    // The argument's name in the source.
    const char *name;
    // The argument's type in the source.
    const char *type_name;
    // The `.value_kind` in the metadata, such as `by_value` or `hidden_block_count_x`.
    const char *value_kind;
    // The offset in bytes from `kernarg_address`.
    uint32_t offset;
    // The argument's size in bytes.
    uint32_t length;
    // One of the `AQLHOOK_ARGUMENT_` constants.
    uint32_t kind;
    // One of the `AQLHOOK_ADDRESS_SPACE_` constants.
    uint32_t address_space;
    // Whether the metadata marks the memory that the argument points to as read-only.
    bool is_read_only;
} aqlhook_argument;

// A GPU. It stays valid for the life of the process.
typedef struct aqlhook_agent {
    // The size of this struct in bytes. Later versions append to it.
    size_t size;
    // The index among the GPUs that are visible to the process, from 0.
    uint32_t index;
    // The driver's node id.
    uint32_t node;
    // `hsa_agent_t`.
    uint64_t handle;
    // The instruction set, such as "gfx90a".
    char name[64];
    // The product name.
    char product[64];
    // The number of compute units.
    uint32_t compute_units;
    // Work-items in a wave.
    uint32_t wavefront_size;
    // The maximum number of work-items in a workgroup.
    uint32_t max_workgroup_size;
    // The maximum LDS size in bytes for a workgroup.
    uint32_t max_group_segment_size;
} aqlhook_agent;

// The entries of `CoreApiTable` and `AmdExtTable`, each by its function's name, such as
// `hsa_queue_create`. Any thread may call these.
//
// A returned function is valid until `hsa_shut_down`. The result is null for an entry that this
// runtime lacks, and for every entry while the runtime is shut down.
typedef struct aqlhook_hsa_tables {
    // The size of this table in bytes. Later versions append to it.
    size_t size;
    // The entry's function from before aqlhook was loaded. A call of it bypasses detours, tools
    // that are listed later and aqlhook, so use `next` for the application's queues and to load
    // kernels.
    const void *(*real)(const struct aqlhook_host *host, const char *name);
    // The function that this plugin's detour of the entry replaced. Without a detour, the entry's
    // function including aqlhook's hook.
    const void *(*next)(const struct aqlhook_host *host, const char *name);
    // Redirects the application's calls of the entry to `function`, which has the entry's
    // signature and forwards through `*next`. `next` points to a static variable that only this
    // detour uses; it is set before the first call and at each later `hsa_init`. Returns null or
    // an error message.
    aqlhook_failure (*detour)(const struct aqlhook_host *host,
                              const char *name,
                              const void *function,
                              const void **next);
    // Disables the plugin after an error in a detour, which cannot return a failure. `cause` is a
    // C string.
    void (*fail)(const struct aqlhook_host *host, const char *cause);
} aqlhook_hsa_tables;

// A queue.
typedef struct aqlhook_queue {
    // The size of this struct in bytes. Later versions append to it.
    size_t size;
    // `hsa_queue_t::id`.
    uint64_t id;
    // The number of slots in its ring.
    uint32_t slots;
    // The application's queue handle, which the application may already have destroyed.
    struct hsa_queue_s *handle;
    // The queue's GPU.
    const struct aqlhook_agent *agent;
} aqlhook_queue;

// The read and write indices of a hardware queue. Both are packet ids, as markers report them.
typedef struct aqlhook_queue_indices {
    // Packets below this have been launched, but may not have completed. The index may lag.
    uint64_t read;
    // Packets below this have been written to the ring.
    uint64_t write;
} aqlhook_queue_indices;

// The compiler's metadata for a kernel. A numeric field that the compiler omitted is 0.
typedef struct aqlhook_kernel_metadata {
    // The size of this struct in bytes. Later versions append to it.
    size_t size;
    // The arguments in order, hidden ones included. Each lies within `kernarg_size`.
    const struct aqlhook_argument *arguments;
    // The length of `arguments`.
    size_t argument_count;
    // The required alignment of the argument block.
    uint32_t kernarg_alignment;
    // The maximum number of work-items in a workgroup.
    uint32_t max_workgroup_size;
    // The required workgroup size, or zeros if any size is allowed.
    uint32_t required_workgroup_size[3];
    // Lanes in a wave.
    uint32_t wavefront_size;
    // Scalar registers for each wave.
    uint32_t sgpr_count;
    // Vector registers for each work-item.
    uint32_t vgpr_count;
    // Accumulation registers for each work-item.
    uint32_t agpr_count;
    // The number of scalar register spills.
    uint32_t sgpr_spill_count;
    // The number of vector register spills.
    uint32_t vgpr_spill_count;
} aqlhook_kernel_metadata;

// A kernel's functions. Any thread may call them.
typedef struct aqlhook_kernel_table {
    // The size of this table in bytes. Later versions append to it.
    size_t size;
    // Keeps the kernel and its code object valid until the matching `release`.
    void (*retain)(const struct aqlhook_kernel *kernel);
    // Releases the reference that one `retain` added.
    void (*release)(const struct aqlhook_kernel *kernel);
    // The kernel's metadata, which the first call parses. Null if it is missing or corrupt.
    const struct aqlhook_kernel_metadata *(*metadata)(const struct aqlhook_kernel *kernel);
    // The name with control characters escaped. Valid for as long as the kernel is.
    const char *(*printable_name)(const struct aqlhook_kernel *kernel);
    // The kernel's entry of `amdhsa.kernels`, in MessagePack. Sets `size`, to 0 if there is none.
    const uint8_t *(*metadata_bytes)(const struct aqlhook_kernel *kernel, size_t *size);
} aqlhook_kernel_table;

// A kernel. It and all that it points to stay valid while it is retained, even once unloaded.
//
// A dispatch of an address that no readable code object covers has the unnamed kernel.
typedef struct aqlhook_kernel {
    // The size of this struct in bytes. Later versions append to it.
    size_t size;
    // The functions to call with this kernel.
    const struct aqlhook_kernel_table *table;
    // Unique in the process, and never reused. 0 for the unnamed kernel.
    uint64_t id;
    // The demangled name, in UTF-8, or `(unnamed)`. It may contain control characters.
    const char *name;
    // The length of `name` in bytes, without the terminator.
    size_t name_length;
    // The symbol's name without `.kd`, in UTF-8. Empty for the unnamed kernel.
    const char *mangled_name;
    // The length of `mangled_name` in bytes, without the terminator.
    size_t mangled_name_length;
    // The `kernel_object` of its dispatches. 0 for the unnamed kernel.
    uint64_t object;
    // A host copy of its 64-byte descriptor, aligned to 8. Null for the unnamed kernel.
    const void *descriptor;
    // The code object that contains the kernel. Null for the unnamed kernel.
    const struct aqlhook_code_object *code_object;
    // The size of the arguments in bytes, hidden ones included. 0 for the unnamed kernel.
    uint32_t kernarg_size;
} aqlhook_kernel;

// A code object's functions. Any thread may call them. Their results are valid for as long as the
// code object is.
typedef struct aqlhook_code_object_table {
    // The size of this table in bytes. Later versions append to it.
    size_t size;
    // Keeps the code object and its kernels valid until the matching `release`.
    void (*retain)(const struct aqlhook_code_object *code_object);
    // Releases the reference that one `retain` added.
    void (*release)(const struct aqlhook_code_object *code_object);
    // The ELF file. Sets `size`, to 0 if the bytes are unavailable.
    const uint8_t *(*bytes)(const struct aqlhook_code_object *code_object, size_t *size);
    // The target, such as `amdgcn-amd-amdhsa--gfx90a:xnack-`. Empty if the metadata has none.
    const char *(*target)(const struct aqlhook_code_object *code_object);
    // The number of kernels.
    size_t (*kernel_count)(const struct aqlhook_code_object *code_object);
    // The kernel at `index`, in address order. Null if `index` is out of range.
    const struct aqlhook_kernel *(*kernel)(const struct aqlhook_code_object *code_object,
                                           size_t index);
    // The kernel with this mangled name, with or without `.kd`, or else with this demangled name.
    // Null if there is none.
    const struct aqlhook_kernel *(*find_kernel)(const struct aqlhook_code_object *code_object,
                                                const char *name);
} aqlhook_code_object_table;

// An ELF file, loaded for one agent. It and all that it points to stay valid while it is
// retained, even once unloaded.
typedef struct aqlhook_code_object {
    // The size of this struct in bytes. Later versions append to it.
    size_t size;
    // The functions to call with this code object.
    const struct aqlhook_code_object_table *table;
    // Unique in the process, and never reused.
    uint64_t id;
    // The `hsa_agent_t` handle, or 0 for a program code object.
    uint64_t agent;
    // The `hsa_executable_t` handle.
    uint64_t executable;
    // The base address of the loaded image.
    uint64_t load_base;
    // The size of that image in bytes.
    uint64_t load_size;
    // An address on the agent minus the corresponding address in the ELF file.
    int64_t load_delta;
    // The source that the runtime reports: a `file://` or `memory://` URI, or empty.
    const char *uri;
    // The path in a `file://` URI, percent-decoded. Otherwise null.
    const char *uri_path;
    // The URI's offset in the file, or its address in memory.
    uint64_t uri_offset;
    // The URI's size. 0 if the URI has none, which means the whole file.
    uint64_t uri_size;
    // The process in a `memory://` URI. Otherwise 0.
    uint32_t uri_process;
    // The code object version, such as 5. 0 if the bytes are not a code object.
    uint32_t version;
} aqlhook_code_object;

// A file of kernels that a plugin has opened. Valid for as long as the host is.
typedef struct aqlhook_code_file {
    // Unique in the process, and never 0.
    uint64_t id;
} aqlhook_code_file;

// The result of a kernel lookup. Exactly one of the two fields is null.
typedef struct aqlhook_found {
    // The kernel.
    const struct aqlhook_kernel *kernel;
    // The error message: one line, with control characters escaped.
    const char *reason;
} aqlhook_found;

// A call that the application has made. It may be copied and stored.
typedef struct aqlhook_opencl_call {
    // The call's sequence number in the process, from 1, in order of entry. 0 for no call.
    uint64_t id;
    // The function's name. It stays valid for the life of the process.
    const char *name;
    // The call's start time, in nanoseconds of the host's clock.
    uint64_t start;
    // The id of the command queue argument, or 0.
    uint64_t command_queue;
    // The id of the kernel that the call launches, or 0.
    uint64_t kernel;
    // The id of the calling thread.
    uint32_t thread;
} aqlhook_opencl_call;

// The host's functions. Any thread may call them.
typedef struct aqlhook_host_table {
    // The size of this table in bytes. Later versions append to it.
    size_t size;
    // Keeps the host valid past `destroy`, until the matching `release`.
    void (*retain)(const struct aqlhook_host *host);
    // Releases the reference that one `retain` added.
    void (*release)(const struct aqlhook_host *host);
    // Reads an option. False if the plugin did not declare it.
    bool (*option)(const struct aqlhook_host *host, const char *name, struct aqlhook_value *value);
    // Whether an option of the kind `AQLHOOK_OPTION_PATTERN` has a match in `text`. False if it was not
    // given and has no default.
    bool (*option_matches)(const struct aqlhook_host *host, const char *name, const char *text);
    // Appends `bytes` to the plugin's output atomically. The output is flushed within 250 ms, or,
    // if `now` is true, before this function returns.
    void (*write)(const struct aqlhook_host *host, const void *bytes, size_t size, bool now);
    // Formats a packet as one line. Fills `text` and returns the full length, as `snprintf` does.
    size_t (*format_packet)(const aqlhook_packet *packet, char *text, size_t size);
    // Like `format_packet`, but formats an argument as `name=value` with control characters
    // escaped. The text is empty if the argument is not within the `kernarg_size` bytes of
    // `kernargs`.
    size_t (*format_argument)(const struct aqlhook_argument *argument,
                              const void *kernargs,
                              size_t kernarg_size,
                              char *text,
                              size_t size);
    // Prints one line on stderr, after the plugin's name.
    void (*warn)(const struct aqlhook_host *host, const char *text);
    // Records that the plugin has found an error in the application, for `--error-exitcode`.
    void (*count_finding)(const struct aqlhook_host *host);
    // Sets the interval between calls of the plugin's `tick`; 0 stops the calls.
    void (*tick_every)(const struct aqlhook_host *host, uint64_t nanoseconds);
    // The host's clock, `CLOCK_BOOTTIME`, in nanoseconds.
    uint64_t (*now)(const struct aqlhook_host *host);
    // The GPU with this index; null if `index` is out of range.
    const struct aqlhook_agent *(*agent)(const struct aqlhook_host *host, uint32_t index);
    // Converts a reading of a GPU's clock to the host's.
    uint64_t (*gpu_ticks_to_time)(const struct aqlhook_host *host,
                                  const struct aqlhook_agent *agent,
                                  uint64_t ticks);
    // Copies host or device memory to `bytes`. False if the range at `address` is not mapped.
    bool (*read_memory)(const struct aqlhook_host *host, uint64_t address, void *bytes, size_t size);
    // The resolved path of the output file, valid for as long as the host is. Null for stderr, and
    // after a write error.
    const char *(*output_path)(const struct aqlhook_host *host);
    // ROCr's API tables. Null on the simulator, which has none.
    const struct aqlhook_hsa_tables *(*hsa_tables)(const struct aqlhook_host *host);
    // Reads the indices of the hardware ring behind `queue`, which may be a copy that has outlived
    // the queue. False if the queue has been destroyed.
    bool (*queue_indices)(const struct aqlhook_host *host,
                          const struct aqlhook_queue *queue,
                          struct aqlhook_queue_indices *indices);
    // Reads a signal's value. `signal` may be any value. False if it is not a live signal.
    bool (*signal_value)(const struct aqlhook_host *host, uint64_t signal, int64_t *value);
    // Like `read_memory`, for memory that the host has mapped. It never waits for a GPU.
    bool (*peek_memory)(const struct aqlhook_host *host, uint64_t address, void *bytes, size_t size);
    // The loaded code object whose image contains `address`, for the caller to release; or null.
    // Needs `AQLHOOK_NEEDS_KERNELS`.
    const struct aqlhook_code_object *(*code_object_at)(const struct aqlhook_host *host,
                                                        uint64_t address);
    // Whether the plugin is paused. Its rewriters then receive no packets; ticks and events
    // continue.
    bool (*is_paused)(const struct aqlhook_host *host);
    // Copies a code object, or a clang offload bundle. If the bytes are neither, returns null and
    // sets `reason`, which is valid for as long as the host is. Needs `AQLHOOK_NEEDS_KERNELS`.
    const struct aqlhook_code_file *(*open_code)(const struct aqlhook_host *host,
                                                 const void *bytes,
                                                 size_t size,
                                                 const char **reason);
    // Finds the kernel `name` in `file`. The first call for an `agent` loads the file there. The
    // pointers in the result are valid for as long as the host is.
    struct aqlhook_found (*load_kernel)(const struct aqlhook_host *host,
                                        const struct aqlhook_code_file *file,
                                        const struct aqlhook_agent *agent,
                                        const char *name);
    // Finds the kernel named `pattern`, with `<name>` replaced by the mangled name of `original`.
    // It searches `file`, or the code object of `original` if `file` is null. The result is
    // cached, and is valid for as long as `original` is.
    const struct aqlhook_found *(*find_clone)(const struct aqlhook_host *host,
                                              const struct aqlhook_code_file *file,
                                              const char *pattern,
                                              const struct aqlhook_kernel *original);
    // Whether the process has started OpenCL, and the plugin has `AQLHOOK_NEEDS_OPENCL_CALLS`. If this is
    // false when a queue is created, that queue does not belong to OpenCL.
    bool (*has_opencl_calls)(const struct aqlhook_host *host);
    // Finds the OpenCL call that caused a dispatch, by the `index` in its note. Only the rewriter
    // whose batch contains the dispatch may call this. False if there is no such call, or if the
    // match is ambiguous.
    bool (*opencl_call)(const struct aqlhook_host *host,
                        const struct aqlhook_queue *queue,
                        uint64_t index,
                        struct aqlhook_opencl_call *call);
    // A clock for timeouts, in nanoseconds. It advances only while `tick_every` has enabled ticks,
    // and excludes the time for which the process is stopped, which a late tick reveals.
    uint64_t (*running_time)(const struct aqlhook_host *host);
    // Reads how many counted packets of `queue` are on hardware and have not completed; see
    // `AQLHOOK_NEEDS_COMPLETION_COUNT`. False if the queue has been destroyed, or has no count.
    bool (*incomplete_count)(const struct aqlhook_host *host,
                             const struct aqlhook_queue *queue,
                             uint64_t *count);
    // Writes `size` bytes in one piece to the stderr that the process had when the runtime started.
    // Errors are ignored.
    void (*write_stderr)(const struct aqlhook_host *host, const void *bytes, size_t size);
    // The id that all processes of this run share. It is valid for as long as the host is.
    const char *(*run_id)(const struct aqlhook_host *host);
} aqlhook_host_table;

// One plugin's handle to the framework.
typedef struct aqlhook_host {
    // The functions to call with this host.
    const struct aqlhook_host_table *table;
} aqlhook_host;

// A packet's metadata.
typedef struct aqlhook_note {
    // The packet's id in the shadow queue. An added packet has the id of the packet that it was
    // added for.
    uint64_t index;
    // With `AQLHOOK_NEEDS_ORIGIN`, the time of the packet's doorbell, in nanoseconds of the host's clock.
    uint64_t time;
    // With `AQLHOOK_NEEDS_KERNELS`, the kernel of a dispatch, which may be the unnamed one. Null for other
    // packets.
    const struct aqlhook_kernel *kernel;
    // The name of the plugin that last wrote the packet, or "handler" for a C handler. Null for
    // the application.
    const char *writer;
    // With `AQLHOOK_NEEDS_ORIGIN`, the id of the thread that reserved the slot. 0 if a GPU reserved it.
    uint32_t thread;
    // With `AQLHOOK_NEEDS_KERNELS`, the number of readable bytes at a dispatch's kernarg address.
    uint32_t kernarg_size;
    // Not 0 if markers precede the packet. The value is private to the framework.
    uint32_t markers;
    // Not 0 if a plugin awaits the packet's completion. The value is private to the framework.
    uint32_t completions;
} aqlhook_note;

// Packets in queue order, none of them a marker. Valid during one call of `rewrite`.
typedef struct aqlhook_batch {
    // The size of this struct in bytes. Later versions append to it.
    size_t size;
    // The packets.
    const aqlhook_packet *packets;
    // One note for each packet.
    const struct aqlhook_note *notes;
    // The length of `packets` and of `notes`.
    size_t count;
} aqlhook_batch;

// A packet's position in the hardware queue.
typedef struct aqlhook_placement {
    // The hardware queue.
    struct hsa_queue_s *queue;
    // The packet's id in that queue.
    uint64_t packet_id;
} aqlhook_placement;

// Runs on the thread that writes the hardware ring. `data` is a copy of the callback's data.
typedef aqlhook_failure (*aqlhook_marker_fn)(void *data, const struct aqlhook_placement *placement);

// Frees the resources that `data` owns.
typedef aqlhook_failure (*aqlhook_discard_fn)(void *data);

// Memory from the emitter's `buffer`.
typedef struct aqlhook_buffer {
    // The address, which is the same on the host and on the GPU.
    void *bytes;
    // The requested size in bytes.
    size_t size;
} aqlhook_buffer;

// A packet that has completed. Valid during one callback.
typedef struct aqlhook_completion {
    // The size of this struct in bytes. Later versions append to it.
    size_t size;
    // The packet after the last plugin's edits.
    const aqlhook_packet *packet;
    // The packet's index, origin and kernel. `writer` is null, and `kernarg_size` is 0 unless the
    // application is blocked until the callback returns.
    const struct aqlhook_note *note;
    // The application's queue.
    const struct aqlhook_queue *queue;
    // The packet's id in the hardware queue.
    uint64_t packet_id;
    // The packet's start time on the GPU, in nanoseconds of the host's clock.
    uint64_t start;
    // The packet's end time on the GPU, in nanoseconds of the host's clock.
    uint64_t end;
    // The buffers that plugins allocated for the packet, oldest first.
    const struct aqlhook_buffer *buffers;
    // The length of `buffers`.
    size_t buffer_count;
    // For each buffer, whether it is a shared probe, which later launches may be writing.
    const bool *buffer_is_shared;
    // A copy of the note's `kernarg_size` argument bytes.
    const void *kernargs;
} aqlhook_completion;

// Runs off the launching thread, with exclusive access to the plugin's `state`.
typedef aqlhook_failure (*aqlhook_completion_fn)(void *state,
                                                 void *data,
                                                 const struct aqlhook_completion *completion);

// Blocks a queue. The gate opens automatically when its plugin is paused or disabled.
typedef struct aqlhook_gate {
    // Resumes the queue, and frees the gate. Call it once, on any thread.
    void (*open)(const struct aqlhook_gate *gate);
} aqlhook_gate;

// Runs off the launching thread, with exclusive access to the plugin's `state`. It owns `gate`.
typedef aqlhook_failure (*aqlhook_gate_fn)(void *state, void *data, const struct aqlhook_gate *gate);

// The value of one argument.
typedef struct aqlhook_bytes {
    // The value, at any alignment.
    const void *bytes;
    // The size of the value in bytes.
    size_t size;
} aqlhook_bytes;

// A request to replace a dispatch's kernel with a clone, and its result.
typedef struct aqlhook_swap {
    // The size of this struct in bytes. Later versions append to it.
    size_t size;
    // The kernel to run. Its arguments are the original's, then `values`, then the probe's address
    // if `probe_size` is not 0.
    const struct aqlhook_kernel *clone;
    // The extra arguments.
    const struct aqlhook_bytes *values;
    // The length of `values`.
    size_t value_count;
    // The size of the probe buffer in bytes, or 0 for none.
    size_t probe_size;
    // Whether all of the kernel's launches share one probe buffer, which is zeroed only once.
    bool probe_is_shared;
    // Output: the probe buffer, aligned to 64. The packet's completion callbacks may read it.
    void *probe;
    // Output: null, or the reason that the original kernel runs unchanged. Valid for as long as
    // that kernel is.
    const char *declined;
} aqlhook_swap;

// A launch of a prologue or an epilogue.
typedef struct aqlhook_side_kernel {
    // The size of this struct in bytes. Later versions append to it.
    size_t size;
    // A kernel that is loaded for the queue's GPU.
    const struct aqlhook_kernel *kernel;
    // The kernel's arguments, without the hidden ones.
    const struct aqlhook_bytes *values;
    // The length of `values`.
    size_t value_count;
    // Work-items in the grid. A 0 counts as 1.
    uint32_t grid_size[3];
    // Work-items in a workgroup. A 0 counts as 1.
    uint16_t workgroup_size[3];
    // LDS bytes for each workgroup, beyond the kernel's own.
    uint32_t dynamic_lds_size;
} aqlhook_side_kernel;

// `position` is an index into the batch, and must not decrease between calls. A function
// that takes a callback copies `size` bytes of `data` for it.
//
// A function that returns false or null has disabled the plugin and reported the error.
typedef struct aqlhook_emitter_table {
    // The size of this table in bytes. Later versions append to it.
    size_t size;
    // Inserts `packet` before the packet at `position` and its markers.
    bool (*insert_before)(struct aqlhook_emitter *out, size_t position, const aqlhook_packet *packet);
    // Inserts `packet` after the packet at `position`.
    bool (*insert_after)(struct aqlhook_emitter *out, size_t position, const aqlhook_packet *packet);
    // Replaces the packet at `position` with `count` packets, which may be 0. The original's
    // completion signal, barrier bit and fences stay in effect.
    bool (*replace)(struct aqlhook_emitter *out,
                    size_t position,
                    const aqlhook_packet *packets,
                    size_t count);
    // Calls `call` once the packet has its hardware queue id, before hardware can see it.
    bool (*marker)(struct aqlhook_emitter *out,
                   size_t position,
                   aqlhook_marker_fn call,
                   aqlhook_discard_fn discard,
                   const void *data,
                   size_t size);
    // Submits the first `count` packets of the batch, with their edits.
    bool (*flush)(struct aqlhook_emitter *out, size_t count);
    // Calls `call` once the packet has completed. With `before_resume`, neither the application
    // nor the queue's later packets observe the completion until `call` has returned. Needs
    // `AQLHOOK_NEEDS_COMPLETION`.
    bool (*on_complete)(struct aqlhook_emitter *out,
                        size_t position,
                        aqlhook_completion_fn call,
                        aqlhook_discard_fn discard,
                        const void *data,
                        size_t size,
                        bool before_resume);
    // Blocks the queue before the packet. Once all earlier packets have completed, calls `call`
    // with the gate that resumes the queue. Needs `AQLHOOK_NEEDS_COMPLETION`.
    bool (*gate)(struct aqlhook_emitter *out,
                 size_t position,
                 aqlhook_gate_fn call,
                 aqlhook_discard_fn discard,
                 const void *data,
                 size_t size);
    // Returns `size` zeroed bytes that the GPU can access at the same address, aligned to 64. They
    // are recycled after the packet, or its replacement, has completed and its callbacks have run.
    // Needs `AQLHOOK_NEEDS_COMPLETION`, and the rewriter's `buffer_bytes_per_packet`.
    void *(*buffer)(struct aqlhook_emitter *out, size_t position, size_t size);
    // Replaces the dispatch at `position`, as it is in the batch, with a dispatch of a clone. If
    // the swap is declined, changes nothing and still returns true. Has the requirements of
    // `buffer`, and needs `AQLHOOK_NEEDS_KERNELS`.
    bool (*swap)(struct aqlhook_emitter *out, size_t position, struct aqlhook_swap *swap);
    // Runs a kernel to completion before the packet starts. With `is_epilogue`, runs it after the
    // packet, and before the packet's completion signal and callbacks. Has the requirements of
    // `swap`.
    bool (*side_kernel)(struct aqlhook_emitter *out,
                        size_t position,
                        const struct aqlhook_side_kernel *launch,
                        bool is_epilogue);
    // Copies the first `size` argument bytes of a dispatch, and never faults. Returns false,
    // without disabling the plugin, if `size` exceeds the note's `kernarg_size` or the memory has
    // been freed. `position` may be any packet of the batch. Needs `AQLHOOK_NEEDS_KERNELS`.
    bool (*read_kernargs)(struct aqlhook_emitter *out, size_t position, void *to, size_t size);
} aqlhook_emitter_table;

// Records a rewriter's edits. Valid during one call of `rewrite`.
typedef struct aqlhook_emitter {
    // The functions to call with this emitter.
    const struct aqlhook_emitter_table *table;
} aqlhook_emitter;

// Records edits to `batch` in `out`. Packets without an edit are forwarded unchanged.
typedef aqlhook_failure (*aqlhook_rewrite_fn)(void *state,
                                              const struct aqlhook_batch *batch,
                                              struct aqlhook_emitter *out);

// A plugin's rewriter for one queue. One thread at a time calls it.
typedef struct aqlhook_rewriter {
    // Passed to both functions.
    void *state;
    // If null, the queue's packets are forwarded unchanged.
    aqlhook_rewrite_fn rewrite;
    // Called once, after the last `rewrite`. May be null.
    aqlhook_discard_fn destroy;
    // The maximum number of buffer bytes that the rewriter allocates for one packet.
    size_t buffer_bytes_per_packet;
} aqlhook_rewriter;

// One of the application's OpenCL objects.
typedef struct aqlhook_opencl_object {
    // Unique among the objects of all kinds, and never 0.
    uint64_t id;
    // The application's handle, which may have been freed and reused.
    size_t handle;
    // One of the `AQLHOOK_OPENCL_` constants.
    uint32_t kind;
} aqlhook_opencl_object;

// The details of an `AQLHOOK_EVENT_OPENCL_` event. Fields that its kind does not use are 0 or null.
typedef struct aqlhook_opencl_event {
    // The size of this struct in bytes. Later versions append to it.
    size_t size;
    // The call that has returned, or that has created a `cl_event`.
    struct aqlhook_opencl_call call;
    // The object that the event is about.
    struct aqlhook_opencl_object object;
    // An error code, or a `cl_event`'s execution status.
    int32_t status;
    // A new `cl_event`'s `cl_command_type`.
    uint32_t command_type;
    // The id of a new kernel's program.
    uint64_t program;
    // A new kernel's name.
    const char *name;
    // The index of a kernel argument, from 0.
    uint32_t argument;
    // The argument's value, whose size is the event's `bytes`. Null if the application passed only
    // a size.
    const void *value;
} aqlhook_opencl_event;

// An event. Valid during one call. Fields that its `kind` does not use are 0 or null.
typedef struct aqlhook_event {
    // The size of this struct in bytes. Later versions append to it.
    size_t size;
    // One of the `AQLHOOK_EVENT_` constants. Ignore unknown values.
    uint32_t kind;
    // A status, or flags.
    uint32_t code;
    // The time of the event, in nanoseconds of the host's clock.
    uint64_t time;
    // The queue.
    const struct aqlhook_queue *queue;
    // The GPU.
    const struct aqlhook_agent *agent;
    // The code object.
    const struct aqlhook_code_object *code_object;
    // An address on the GPU.
    uint64_t address;
    // A packet's id in the hardware queue.
    uint64_t packet_id;
    // A size in bytes.
    uint64_t bytes;
    // The details of an `AQLHOOK_EVENT_OPENCL_` event.
    const struct aqlhook_opencl_event *opencl;
} aqlhook_event;

// Receives the reply to a command. Valid during one call.
typedef struct aqlhook_reply {
    // Appends text. With `is_error`, `aqlhook ctl` prints the whole reply on stderr and fails.
    void (*write)(struct aqlhook_reply *reply, const char *text, size_t size, bool is_error);
} aqlhook_reply;

// Describes a plugin. Any function may be null.
//
// The host serializes the functions that take the plugin's `state`, so `state` needs no lock.
typedef struct aqlhook_plugin {
    // The size of this struct in bytes. Later versions append to it.
    size_t size;
    // The oldest `AQLHOOK_INTERFACE_VERSION` that the plugin can run on.
    uint32_t interface_version;
    // The name in messages.
    const char *name;
    // A one-line description of the plugin.
    const char *about;
    // The `AQLHOOK_NEEDS_` constants of the services that the plugin uses.
    uint64_t needs;
    // The plugin's options.
    const struct aqlhook_option *options;
    // The length of `options`.
    size_t option_count;
    // Help text with one line for each command. May be null.
    const char *commands;
    // Starts the plugin, and may set `state`. `host` is valid until `destroy` has returned.
    // Without this function, the plugin's state is its host.
    aqlhook_failure (*create)(const struct aqlhook_host *host, void **state);
    // The rewriter of every queue, with the host as its state, unless `create_rewriter` replaces
    // it.
    aqlhook_rewrite_fn rewrite;
    // Sets up `rewriter` for a new queue. On entry, `rewriter` has `rewrite` as its function and
    // the host as its state. `queue` is valid until the rewriter is destroyed.
    aqlhook_failure (*create_rewriter)(void *state,
                                       const struct aqlhook_queue *queue,
                                       struct aqlhook_rewriter *rewriter);
    // Handles an event of a queue, a GPU, a code object or OpenCL.
    aqlhook_failure (*event)(void *state, const struct aqlhook_event *event);
    // Called at the interval that the host's `tick_every` has set.
    aqlhook_failure (*tick)(void *state);
    // Handles a command of `count` words from `aqlhook ctl`.
    aqlhook_failure (*command)(void *state,
                               const char *const *words,
                               size_t count,
                               struct aqlhook_reply *reply);
    // Called at process exit, after the plugin's rewriters have been destroyed.
    aqlhook_failure (*finish)(void *state);
    // Frees the state, in hosts that outlive their plugins.
    aqlhook_discard_fn destroy;
    // With `AQLHOOK_NEEDS_OUTPUT`, the value of `out` when none is given. Null for stderr.
    const char *default_output;
} aqlhook_plugin;

// The only function that a plugin's library exports, under the name `aqlhook_negotiate`. It
// receives the host's `AQLHOOK_INTERFACE_VERSION`, and returns a description that stays valid.
typedef const struct aqlhook_plugin *(*aqlhook_negotiate_fn)(uint32_t host_version);

/* END GENERATED */

/* ---- Packets ---- */

/* The 64 bytes of one ring slot. Both kinds of dispatch keep `workgroup_size`, the segment sizes,
 * `kernel_object`, `kernarg_address` and `completion_signal` at the same offsets, so `dispatch` reads
 * and edits those of either. */
union aqlhook_packet {
    uint64_t words[8];
    uint8_t bytes[64];
    uint16_t header;
    aqlhook_kernel_dispatch dispatch;
    aqlhook_extended_dispatch extended_dispatch;
    aqlhook_agent_dispatch agent_dispatch;
    aqlhook_barrier barrier;
    aqlhook_barrier_value barrier_value;
    aqlhook_pm4_indirect_buffer pm4;
};

/* One of the AQLHOOK_PACKET_ constants. */
static inline unsigned aqlhook_packet_type(const aqlhook_packet *packet) { return packet->bytes[0]; }

/* Whether `packet` is an AMD vendor packet with this AQLHOOK_FORMAT_ constant. */
static inline bool aqlhook_has_format(const aqlhook_packet *packet, unsigned format)
{
    return aqlhook_packet_type(packet) == AQLHOOK_PACKET_VENDOR_SPECIFIC && packet->bytes[2] == format;
}

/* Whether `packet` launches a kernel, as a classic or an extended dispatch. */
static inline bool aqlhook_is_dispatch(const aqlhook_packet *packet)
{
    return aqlhook_packet_type(packet) == AQLHOOK_PACKET_KERNEL_DISPATCH ||
           aqlhook_has_format(packet, AQLHOOK_FORMAT_EXTENDED_DISPATCH);
}

/* The number of dimensions of either kind of dispatch. */
static inline unsigned aqlhook_dimensions(const aqlhook_packet *packet)
{
    bool is_extended = aqlhook_has_format(packet, AQLHOOK_FORMAT_EXTENDED_DISPATCH);
    return (is_extended ? packet->extended_dispatch.setup : packet->dispatch.setup) & 3u;
}

/* Work-items in the grid of either kind of dispatch, along axis 0, 1 or 2. */
static inline uint64_t aqlhook_grid_size(const aqlhook_packet *packet, unsigned axis)
{
    const aqlhook_extended_dispatch *extended = &packet->extended_dispatch;
    const uint64_t clusters[3] = {extended->cluster_count_x, extended->cluster_count_y, extended->cluster_count_z};
    if (!aqlhook_has_format(packet, AQLHOOK_FORMAT_EXTENDED_DISPATCH))
        return packet->dispatch.grid_size[axis];
    return clusters[axis] * extended->cluster_size[axis] * extended->workgroup_size[axis];
}

/* A barrier that makes later packets wait until all earlier ones have finished. */
static inline aqlhook_packet aqlhook_barrier_after_earlier_packets(void)
{
    aqlhook_packet packet = {{AQLHOOK_PACKET_BARRIER_AND | AQLHOOK_HEADER_BARRIER}};
    return packet;
}

/* ---- Editing a batch ----
 * `position` is an index into the batch, and must not decrease between calls. False or NULL means
 * that the plugin has been disabled after an error, which is reported, and that later calls do nothing. */

static inline bool aqlhook_insert_before(aqlhook_emitter *out, size_t position, aqlhook_packet packet)
{
    return out->table->insert_before(out, position, &packet);
}

static inline bool aqlhook_insert_after(aqlhook_emitter *out, size_t position, aqlhook_packet packet)
{
    return out->table->insert_after(out, position, &packet);
}

/* With the next three functions, the original's completion signal, barrier bit and fences stay in effect. */
static inline bool aqlhook_replace(aqlhook_emitter *out, size_t position, const aqlhook_packet *packets, size_t count)
{
    return out->table->replace(out, position, packets, count);
}

static inline bool aqlhook_edit(aqlhook_emitter *out, size_t position, aqlhook_packet edited)
{
    return aqlhook_replace(out, position, &edited, 1);
}

static inline bool aqlhook_drop(aqlhook_emitter *out, size_t position) { return aqlhook_replace(out, position, NULL, 0); }

/* Submits the first `count` packets of the batch immediately. */
static inline bool aqlhook_flush(aqlhook_emitter *out, size_t count) { return out->table->flush(out, count); }

/* Allocates `size` zeroed bytes that the GPU can access until the packet's completion callbacks have run. */
static inline void *aqlhook_take_buffer(aqlhook_emitter *out, size_t position, size_t size)
{
    return out->table->buffer(out, position, size);
}

/* ---- Instrumentation ----
 * These need AQLHOOK_NEEDS_KERNELS and AQLHOOK_NEEDS_COMPLETION, and a `buffer_bytes_per_packet` of
 * AQLHOOK_MAX_KERNARG_BYTES more than the probe's size. */

/* The names that Omniprobe's compiler pass gives to clones. */
#define AQLHOOK_CLONE_PATTERN "__amd_crk_<name>Pv"
/* Initialises an `aqlhook_bytes` with a variable. */
#define AQLHOOK_VALUE(variable) {&(variable), sizeof(variable)}

/* Runs `clone` instead of a dispatch's kernel, with `count` more arguments and then, unless
 * `probe_size` is 0, a zeroed buffer. Check `declined` and `probe` in the result. */
static inline aqlhook_swap aqlhook_swap_kernel(aqlhook_emitter *out, size_t position, const aqlhook_kernel *clone,
                                               const aqlhook_bytes *values, size_t count, size_t probe_size)
{
    aqlhook_swap swap = {sizeof swap, clone, values, count, probe_size, false, NULL, NULL};
    if (!out->table->swap(out, position, &swap))
        swap.declined = "the plugin was disabled after an error";
    return swap;
}

/* A launch in one dimension, for `aqlhook_prologue` and `aqlhook_epilogue`. */
static inline aqlhook_side_kernel aqlhook_launch_of(const aqlhook_kernel *kernel, uint32_t work_items, uint16_t workgroup_size,
                                                    const aqlhook_bytes *values, size_t count)
{
    aqlhook_side_kernel launch = {sizeof launch, kernel, values, count, {work_items, 1, 1}, {workgroup_size, 1, 1}, 0};
    return launch;
}

static inline bool aqlhook_prologue(aqlhook_emitter *out, size_t position, aqlhook_side_kernel launch)
{
    return out->table->side_kernel(out, position, &launch, false);
}

static inline bool aqlhook_epilogue(aqlhook_emitter *out, size_t position, aqlhook_side_kernel launch)
{
    return out->table->side_kernel(out, position, &launch, true);
}

/* ---- Callbacks on a packet ----
 * Each callback receives a copy of `size` bytes of `data`, AQLHOOK_MAX_CALLBACK_BYTES at most. */

/* Calls `call` once the packet has its hardware queue id, before hardware can see it. */
static inline bool aqlhook_mark(aqlhook_emitter *out, size_t position, aqlhook_marker_fn call, const void *data, size_t size);
/* Calls `call` once the packet has completed. */
static inline bool aqlhook_on_complete(aqlhook_emitter *out, size_t position, aqlhook_completion_fn call, const void *data, size_t size);
/* Like `aqlhook_on_complete`, but the application does not observe the completion until `call` has returned. */
static inline bool aqlhook_before_resume(aqlhook_emitter *out, size_t position, aqlhook_completion_fn call, const void *data, size_t size);
/* Blocks the queue before the packet, and calls `call` once all earlier packets have completed. */
static inline bool aqlhook_add_gate(aqlhook_emitter *out, size_t position, aqlhook_gate_fn call, const void *data, size_t size);

/* Resumes the queue. Call it once for each gate, on any thread. */
static inline void aqlhook_open_gate(const aqlhook_gate *gate) { gate->open(gate); }

/* ---- Kernels, with AQLHOOK_NEEDS_KERNELS ---- */

/* The demangled name with control characters escaped. `kernel->name` is the unescaped name.
 * A note's kernel is NULL without AQLHOOK_NEEDS_KERNELS, and for a packet that is not a dispatch. */
static inline const char *aqlhook_kernel_name(const aqlhook_kernel *kernel)
{
    return kernel ? kernel->table->printable_name(kernel) : "(no kernel)";
}

/* Finds the OpenCL call that caused the dispatch at `position`. False for another packet, if there is
 * no such call, or if the match is ambiguous. `queue` is the argument of `create_rewriter`. */
static inline bool aqlhook_find_opencl_call(const aqlhook_host *host, const aqlhook_queue *queue,
                                            const aqlhook_batch *batch, size_t position,
                                            aqlhook_opencl_call *call)
{
    return aqlhook_is_dispatch(&batch->packets[position]) &&
           host->table->opencl_call(host, queue, batch->notes[position].index, call);
}

/* Keeps a kernel valid after the callback that received it returns, until `aqlhook_release_kernel`. */
static inline const aqlhook_kernel *aqlhook_retain_kernel(const aqlhook_kernel *kernel)
{
    if (kernel)
        kernel->table->retain(kernel);
    return kernel;
}

static inline void aqlhook_release_kernel(const aqlhook_kernel *kernel)
{
    if (kernel)
        kernel->table->release(kernel);
}

/* One of a kernel's arguments, hidden ones included. NULL if `index` is out of range, or without metadata. */
static inline const aqlhook_argument *aqlhook_kernel_argument(const aqlhook_kernel *kernel, size_t index)
{
    const aqlhook_kernel_metadata *metadata = kernel ? kernel->table->metadata(kernel) : NULL;
    return metadata && index < metadata->argument_count ? &metadata->arguments[index] : NULL;
}

/* A dispatch's argument bytes, of which its note's `kernarg_size` may be read. */
static inline const void *aqlhook_kernargs(const aqlhook_packet *packet)
{
    return (const void *)(uintptr_t)packet->dispatch.kernarg_address;
}

/* Copies argument `index` to `value`. False unless the argument has `size` bytes and is readable. */
static inline bool aqlhook_read_argument(const aqlhook_packet *packet, const aqlhook_note *note, size_t index,
                                         void *value, size_t size)
{
    const aqlhook_argument *argument = aqlhook_kernel_argument(note->kernel, index);
    if (!argument || argument->length != size || argument->offset + size > note->kernarg_size)
        return false;
    memcpy(value, (const char *)aqlhook_kernargs(packet) + argument->offset, size);
    return true;
}

/* ---- The host. Its table has more: ticks, clocks, agents, device memory ---- */

/* NULL if the option was not given and has no default. */
static inline const char *aqlhook_option_text(const aqlhook_host *host, const char *name)
{
    aqlhook_value value;
    return host->table->option(host, name, &value) ? value.text : NULL;
}

/* A number, a flag, nanoseconds or bytes. 0 if the option was not given and has no default. */
static inline int64_t aqlhook_option_number(const aqlhook_host *host, const char *name)
{
    aqlhook_value value;
    return host->table->option(host, name, &value) ? value.number : 0;
}

static inline uintptr_t aqlhook_hsa_entry_(const aqlhook_host *host, const char *name, bool is_real)
{
    const aqlhook_hsa_tables *tables = host->table->hsa_tables(host);
    return tables ? (uintptr_t)(is_real ? tables->real : tables->next)(host, name) : 0;
}

static inline aqlhook_failure aqlhook_detour_(const aqlhook_host *host, const char *name, uintptr_t function, void *next)
{
    const aqlhook_hsa_tables *tables = host->table->hsa_tables(host);
    if (!tables)
        return "the simulator has no HSA tables";
    return tables->detour(host, name, (const void *)function, (const void **)next);
}

/* The functions of `aqlhook_hsa_tables`, with the type that the HSA headers give `entry`:
 *
 *     static __typeof__(&hsa_queue_destroy) next;
 *     failure = AQLHOOK_DETOUR(host, hsa_queue_destroy, my_queue_destroy, next);
 */
#ifdef __cpp_exceptions
/* An exception in `function` disables the plugin. The call is then forwarded, unless `function` had
 * done that, and later calls bypass `function`. */
#define AQLHOOK_THUNKS_(entry) aqlhook_::thunks<aqlhook_::hash_name(#entry), __typeof__(&entry)>
#define AQLHOOK_HSA_REAL(host, entry) (AQLHOOK_THUNKS_(entry)::get_function(host, #entry, true))
#define AQLHOOK_HSA_NEXT(host, entry) (AQLHOOK_THUNKS_(entry)::get_function(host, #entry, false))
#define AQLHOOK_DETOUR(host, entry, function, next) (AQLHOOK_THUNKS_(entry)::add_hook(host, #entry, function, &(next)))
#else
#define AQLHOOK_HSA_REAL(host, entry) ((__typeof__(&entry))aqlhook_hsa_entry_(host, #entry, true))
#define AQLHOOK_HSA_NEXT(host, entry) ((__typeof__(&entry))aqlhook_hsa_entry_(host, #entry, false))
#define AQLHOOK_DETOUR(host, entry, function, next) \
    ((void)sizeof((next) == &entry && (next) == (function)), aqlhook_detour_(host, #entry, (uintptr_t)(function), &(next)))
#endif

enum aqlhook_sink_ { AQLHOOK_BUFFERED_, AQLHOOK_NOW_, AQLHOOK_WARNING_, AQLHOOK_REPLY_, AQLHOOK_ERROR_REPLY_ };

__attribute__((format(printf, 4, 5))) static inline void
aqlhook_print_(enum aqlhook_sink_ sink, const aqlhook_host *host, aqlhook_reply *reply, const char *format, ...)
{
    char line[1024], *text = line;
    va_list values;
    int length;
    va_start(values, format);
    length = vsnprintf(line, sizeof line, format, values);
    va_end(values);
    if (length >= (int)sizeof line && (text = (char *)malloc((size_t)length + 1)) != NULL) {
        va_start(values, format);
        vsnprintf(text, (size_t)length + 1, format, values);
        va_end(values);
    }
    if (length < 0 || !text) {
        static const char placeholder[] = "(text that could not be formatted)\n";
        text = (char *)memcpy(line, placeholder, sizeof placeholder);
        length = sizeof placeholder - 1;
    }
    if (sink == AQLHOOK_REPLY_ || sink == AQLHOOK_ERROR_REPLY_)
        reply->write(reply, text, (size_t)length, sink == AQLHOOK_ERROR_REPLY_);
    else if (sink == AQLHOOK_WARNING_)
        host->table->warn(host, text);
    else
        host->table->write(host, text, (size_t)length, sink == AQLHOOK_NOW_);
    if (text != line)
        free(text);
}

/* Each takes a format and values, as `printf` does, and writes its text atomically. */
/* To the plugin's output, which the host flushes. */
#define aqlhook_printf(host, ...) aqlhook_print_(AQLHOOK_BUFFERED_, host, NULL, __VA_ARGS__)
/* Like `aqlhook_printf`, but unbuffered, so that the text survives a crash. */
#define aqlhook_printf_now(host, ...) aqlhook_print_(AQLHOOK_NOW_, host, NULL, __VA_ARGS__)
/* One line on stderr, after the plugin's name. */
#define aqlhook_warn(host, ...) aqlhook_print_(AQLHOOK_WARNING_, host, NULL, __VA_ARGS__)
/* The reply to a command, or its error message. */
#define aqlhook_answer(reply, ...) aqlhook_print_(AQLHOOK_REPLY_, NULL, reply, __VA_ARGS__)
#define aqlhook_refuse(reply, ...) aqlhook_print_(AQLHOOK_ERROR_REPLY_, NULL, reply, __VA_ARGS__)

/* ---- Exporting ----
 * AQLHOOK_EXPORT takes the fields of `aqlhook_plugin`; C++ requires them in the order of that struct:
 *
 *     AQLHOOK_EXPORT(.name = "count", .about = "Counts", AQLHOOK_OPTIONS(options), .rewrite = rewrite);
 */

/* The two fields for an array of `aqlhook_option`. */
#define AQLHOOK_OPTIONS(array) .options = (array), .option_count = sizeof(array) / sizeof *(array)

#define AQLHOOK_FIELDS_(...) \
    {.size = sizeof(aqlhook_plugin), .interface_version = AQLHOOK_INTERFACE_VERSION, __VA_ARGS__}

#ifndef __cplusplus

#define AQLHOOK_EXPORT(...)                                                                  \
    __attribute__((visibility("default"))) const aqlhook_plugin *aqlhook_negotiate(uint32_t); \
    static const aqlhook_plugin aqlhook_exported_;                                           \
    const aqlhook_plugin *aqlhook_negotiate(uint32_t aqlhook_version_)                       \
    {                                                                                        \
        (void)aqlhook_version_;                                                              \
        return &aqlhook_exported_;                                                           \
    }                                                                                        \
    static const aqlhook_plugin aqlhook_exported_ = AQLHOOK_FIELDS_(__VA_ARGS__)

static inline bool aqlhook_mark(aqlhook_emitter *out, size_t position, aqlhook_marker_fn call, const void *data, size_t size)
{
    return out->table->marker(out, position, call, NULL, data, size);
}

static inline bool aqlhook_on_complete(aqlhook_emitter *out, size_t position, aqlhook_completion_fn call, const void *data, size_t size)
{
    return out->table->on_complete(out, position, call, NULL, data, size, false);
}

static inline bool aqlhook_before_resume(aqlhook_emitter *out, size_t position, aqlhook_completion_fn call, const void *data, size_t size)
{
    return out->table->on_complete(out, position, call, NULL, data, size, true);
}

static inline bool aqlhook_add_gate(aqlhook_emitter *out, size_t position, aqlhook_gate_fn call, const void *data, size_t size)
{
    return out->table->gate(out, position, call, NULL, data, size);
}

#else

/* ---- C++ ----
 * The host cannot catch an exception. So every function that reaches it through this header is
 * wrapped: an exception disables the plugin, with `what()` as the error message. */

namespace aqlhook {

/* The base class for AQLHOOK_EXPORT_CLASS. A derived class redefines the members that it needs. */
struct plugin {
    const aqlhook_host *const host;
    /* The maximum number of bytes that a rewriter allocates with `aqlhook_take_buffer` for one packet. */
    size_t buffer_bytes_per_packet = 0;

    explicit plugin(const aqlhook_host *plugin_host) : host(plugin_host) {}
    /* Returns a queue's rewriter. Rewriters run concurrently with each other and with the other members. */
    auto rewriter(const aqlhook_queue &)
    {
        return [](const aqlhook_batch &, aqlhook_emitter *) {};
    }
    void event(const aqlhook_event &) {}
    void tick() {}
    void command(const char *const *, size_t, aqlhook_reply *reply) { aqlhook_refuse(reply, "the plugin takes no commands"); }
    void finish() {}
};

} // namespace aqlhook

/* The inner namespace is unnamed, so that two plugins in one process share no symbols. */
namespace aqlhook_ {
namespace {

template <class Function> aqlhook_failure guard(Function function) noexcept
{
#ifdef __cpp_exceptions
    try {
        return function();
    } catch (const std::exception &error) {
        const char *cause = strdup(error.what()); /* Never freed: a plugin fails once. */
        return cause ? cause : "out of memory";
    } catch (...) {
        return "it threw a type other than std::exception";
    }
#else
    return function();
#endif
}

/* Like `guard`, for a function that returns void. */
template <class Function> aqlhook_failure guard_void(Function function) noexcept
{
    return guard([&]() -> aqlhook_failure { return function(), nullptr; });
}

template <class T> aqlhook_failure destroy(void *object)
{
    return guard_void([&] { delete static_cast<T *>(object); });
}

template <class F, class T> aqlhook_failure call(void *state, void *data, const T *argument)
{
    return guard([&] { return (*static_cast<F *>(data))(state, argument); });
}

/* The kinds of callback. Each passes a trivially copyable closure to the host. */
struct marker {
    template <class F> static bool attach_to_packet(aqlhook_emitter *out, size_t position, F closure, aqlhook_discard_fn discard)
    {
        auto run = [](void *data, const aqlhook_placement *placement) { return call<F>(nullptr, data, placement); };
        return out->table->marker(out, position, run, discard, &closure, sizeof closure);
    }
};

template <bool before_resume> struct completion {
    template <class F> static bool attach_to_packet(aqlhook_emitter *out, size_t position, F closure, aqlhook_discard_fn discard)
    {
        return out->table->on_complete(out, position, call<F, aqlhook_completion>, discard, &closure, sizeof closure, before_resume);
    }
};

struct gate {
    template <class F> static bool attach_to_packet(aqlhook_emitter *out, size_t position, F closure, aqlhook_discard_fn discard)
    {
        return out->table->gate(out, position, call<F, aqlhook_gate>, discard, &closure, sizeof closure);
    }
};

/* A pointer to a closure that is too large to store inline, or is not trivially copyable. */
template <class F> struct box {
    F *closure;
    template <class T> aqlhook_failure operator()(void *state, const T *argument)
    {
        return (*std::unique_ptr<F>(closure))(state, argument);
    }
    static aqlhook_failure discard(void *data) { return destroy<F>(static_cast<box *>(data)->closure); }
};

template <class Kind, class F> bool attach(aqlhook_emitter *out, size_t position, F closure, std::true_type)
{
    return Kind::attach_to_packet(out, position, std::move(closure), nullptr);
}

template <class Kind, class F> bool attach(aqlhook_emitter *out, size_t position, F closure, std::false_type)
{
    auto owned = std::make_unique<F>(std::move(closure));
    return Kind::attach_to_packet(out, position, box<F>{owned.get()}, box<F>::discard) && owned.release();
}

template <class Kind, class F> bool attach(aqlhook_emitter *out, size_t position, F closure)
{
    constexpr bool is_inline = std::is_trivially_copyable<F>::value && sizeof(F) <= AQLHOOK_MAX_CALLBACK_BYTES && alignof(F) <= 8;
    return attach<Kind>(out, position, std::move(closure), std::integral_constant<bool, is_inline>());
}

template <class Kind, class F> bool attach_lambda(aqlhook_emitter *out, size_t position, F lambda)
{
    return attach<Kind>(out, position, [callback = std::move(lambda)](void *, auto *argument) mutable -> aqlhook_failure {
        return callback(*argument), nullptr;
    });
}

template <class Kind, class F> bool attach_data(aqlhook_emitter *out, size_t position, F function, const void *data, size_t size)
{
    auto attach_copy = [&](auto copy) {
        if (size)
            memcpy(copy.data(), data, size);
        return attach<Kind>(out, position, [=](void *state, auto *argument) mutable { return function(state, copy.data(), argument); });
    };
    /* The function's address takes one word of the inline storage. */
    using words = std::array<uint64_t, AQLHOOK_MAX_CALLBACK_BYTES / 8 - 1>;
    return size <= sizeof(words) ? attach_copy(words()) : attach_copy(std::vector<uint64_t>(size / 8 + 1));
}

/* Replaces `rewriter` with a wrapper that owns it and catches its exceptions. */
inline void guard_rewriter(aqlhook_rewriter *rewriter)
{
    rewriter->state = new aqlhook_rewriter(*rewriter);
    if (rewriter->rewrite)
        rewriter->rewrite = [](void *state, const aqlhook_batch *batch, aqlhook_emitter *out) {
            auto *inner = static_cast<aqlhook_rewriter *>(state);
            return guard([&] { return inner->rewrite(inner->state, batch, out); });
        };
    rewriter->destroy = [](void *state) {
        std::unique_ptr<aqlhook_rewriter> inner(static_cast<aqlhook_rewriter *>(state));
        return guard([&] { return inner->destroy ? inner->destroy(inner->state) : nullptr; });
    };
}

/* Returns `plugin` with each function wrapped in `guard`. */
inline aqlhook_plugin guard_plugin(aqlhook_plugin plugin)
{
    static const aqlhook_plugin inner = plugin;
#define AQLHOOK_GUARD_(function) \
    if (inner.function)          \
    plugin.function = [](auto... values) -> aqlhook_failure { return guard([&] { return inner.function(values...); }); }
    AQLHOOK_GUARD_(create);
    AQLHOOK_GUARD_(event);
    AQLHOOK_GUARD_(tick);
    AQLHOOK_GUARD_(command);
    AQLHOOK_GUARD_(finish);
    AQLHOOK_GUARD_(destroy);
#undef AQLHOOK_GUARD_
    plugin.create_rewriter = [](void *state, const aqlhook_queue *queue, aqlhook_rewriter *rewriter) {
        return guard([&] {
            aqlhook_failure failure = inner.create_rewriter ? inner.create_rewriter(state, queue, rewriter) : nullptr;
            if (!failure)
                guard_rewriter(rewriter);
            return failure;
        });
    };
    return plugin;
}

/* Returns `plugin` with the members of the class `P` as its functions. */
template <class P> aqlhook_plugin bind_class_members(aqlhook_plugin plugin)
{
    using result = aqlhook_failure;
    plugin.create = [](const aqlhook_host *host, void **state) -> result { return *state = new P(host), nullptr; };
    plugin.create_rewriter = [](void *state, const aqlhook_queue *queue, aqlhook_rewriter *rewriter) -> result {
        P *self = static_cast<P *>(state);
        using F = decltype(self->rewriter(*queue));
        rewriter->state = new F(self->rewriter(*queue));
        rewriter->rewrite = [](void *closure, const aqlhook_batch *batch, aqlhook_emitter *out) -> result {
            return (*static_cast<F *>(closure))(*batch, out), nullptr;
        };
        rewriter->destroy = destroy<F>;
        rewriter->buffer_bytes_per_packet = self->buffer_bytes_per_packet;
        return nullptr;
    };
    plugin.event = [](void *state, const aqlhook_event *event) -> result { return static_cast<P *>(state)->event(*event), nullptr; };
    plugin.tick = [](void *state) -> result { return static_cast<P *>(state)->tick(), nullptr; };
    plugin.command = [](void *state, const char *const *words, size_t count, aqlhook_reply *reply) -> result {
        return static_cast<P *>(state)->command(words, count, reply), nullptr;
    };
    plugin.finish = [](void *state) -> result { return static_cast<P *>(state)->finish(), nullptr; };
    plugin.destroy = destroy<P>;
    return plugin;
}

#ifdef __cpp_exceptions
/* FNV-1a. It distinguishes entries with the same signature without a reference to their symbols. */
constexpr uint64_t hash_name(const char *name)
{
    return *name ? (hash_name(name + 1) ^ uint64_t(*name)) * 0x100000001b3 : 0xcbf29ce484222325;
}

/* The wrappers of the detours of one entry. The API table gets `enter`, and a detour forwards
 * through `call_next`, which records the result for the case that the detour throws afterwards. */
template <uint64_t Name, class F> class thunks;
template <uint64_t Name, class R, class... A> class thunks<Name, R (*)(A...)> {
    using function_type = R (*)(A...);
    using result_type = std::conditional_t<std::is_void_v<R>, char, R>;

    struct hook {
        const aqlhook_host *host;
        function_type function, *next_variable;
        std::atomic<bool> has_thrown{false};
        std::atomic<hook *> next_hook{nullptr};
    };

    /* One call of a detour. */
    struct frame {
        hook *running;
        std::array<const void *, sizeof...(A)> arguments;
        enum { not_forwarded, forwarding, forwarded } state = not_forwarded;
        result_type result{};
    };

    struct frame_scope {
        frame *const outer;
        explicit frame_scope(frame *inner) : outer(std::exchange(current_frame, inner)) {}
        ~frame_scope() { current_frame = outer; }
    };

    static inline function_type next;
    static inline std::atomic<function_type> real;
    static inline std::atomic<hook *> first_hook;
    static inline thread_local frame *current_frame;

    /* Runs the first hook from `candidate` on that has never thrown, or else `next`. */
    static R run_hooks(hook *candidate, A... arguments)
    {
        for (; candidate; candidate = candidate->next_hook) {
            if (candidate->has_thrown)
                continue;
            frame call{candidate, {&arguments...}};
            try {
                frame_scope scope(&call);
                return candidate->function(arguments...);
            } catch (...) {
                /* The forwarded call has thrown, or the thread is being cancelled. */
                if (call.state == frame::forwarding || !std::current_exception())
                    throw;
                candidate->has_thrown = true;
                const aqlhook_host *host = candidate->host;
                host->table->hsa_tables(host)->fail(host, guard_void([] { throw; }));
            }
            if (call.state == frame::forwarded)
                return static_cast<R>(call.result);
        }
        frame_scope scope(nullptr);
        return next(arguments...);
    }

    template <class Forward> static R record_result(frame *call, Forward forward)
    {
        frame_scope scope(nullptr);
        if (!call)
            return forward();
        call->state = frame::forwarding;
        if constexpr (std::is_void_v<R>)
            forward();
        else
            call->result = forward();
        call->state = frame::forwarded;
        return static_cast<R>(call->result);
    }

    static R enter(A... arguments) { return run_hooks(first_hook, arguments...); }

    static R call_next(A... arguments)
    {
        hook *later = current_frame ? current_frame->running->next_hook.load() : nullptr;
        return record_result(current_frame, [&] { return run_hooks(later, arguments...); });
    }

    /* The call counts as forwarding only if it has the detour's arguments. */
    static R call_real(A... arguments)
    {
        frame *call = current_frame;
        [[maybe_unused]] size_t index = 0;
        const bool is_forwarding = call && (... && !memcmp(call->arguments[index++], &arguments, sizeof(A)));
        return record_result(is_forwarding ? call : nullptr, [&] { return real.load()(arguments...); });
    }

public:
    static function_type get_function(const aqlhook_host *host, const char *name, bool is_real)
    {
        auto function = reinterpret_cast<function_type>(aqlhook_hsa_entry_(host, name, is_real));
        if (!function || !first_hook.load())
            return function;
        if (!is_real)
            return call_next;
        real = function;
        return call_real;
    }

    static aqlhook_failure add_hook(const aqlhook_host *host, const char *name, function_type function, function_type *next_variable)
    {
        if (!function)
            return "the function of a detour is null";
        if (aqlhook_failure failure = aqlhook_detour_(host, name, reinterpret_cast<uintptr_t>(enter), &next))
            return failure;
        *next_variable = call_next;
        std::unique_ptr<hook> added(new hook{host, function, next_variable});
        for (std::atomic<hook *> *link = &first_hook;;) {
            hook *earlier = nullptr;
            if (link->compare_exchange_strong(earlier, added.get()))
                break;
            /* A library that is listed twice adds each hook twice. */
            if (earlier->next_variable == next_variable)
                return earlier->function == function ? nullptr : "another detour keeps its `next` in the same variable";
            link = &earlier->next_hook;
        }
        host->table->retain(added.release()->host);
        return nullptr;
    }
};
#endif

} // namespace
} // namespace aqlhook_

static inline bool aqlhook_mark(aqlhook_emitter *out, size_t position, aqlhook_marker_fn call, const void *data, size_t size)
{
    auto stateless = [call](void *, void *copy, const aqlhook_placement *placement) { return call(copy, placement); };
    return aqlhook_::attach_data<aqlhook_::marker>(out, position, stateless, data, size);
}

static inline bool aqlhook_on_complete(aqlhook_emitter *out, size_t position, aqlhook_completion_fn call, const void *data, size_t size)
{
    return aqlhook_::attach_data<aqlhook_::completion<false>>(out, position, call, data, size);
}

static inline bool aqlhook_before_resume(aqlhook_emitter *out, size_t position, aqlhook_completion_fn call, const void *data, size_t size)
{
    return aqlhook_::attach_data<aqlhook_::completion<true>>(out, position, call, data, size);
}

static inline bool aqlhook_add_gate(aqlhook_emitter *out, size_t position, aqlhook_gate_fn call, const void *data, size_t size)
{
    return aqlhook_::attach_data<aqlhook_::gate>(out, position, call, data, size);
}

/* Overloads for a lambda, which receives a reference to the placement, completion or gate. A lambda that
 * captures only plain data, AQLHOOK_MAX_CALLBACK_BYTES at most, costs no allocation. */
template <class F> static bool aqlhook_mark(aqlhook_emitter *out, size_t position, F lambda)
{
    return aqlhook_::attach_lambda<aqlhook_::marker>(out, position, std::move(lambda));
}

template <class F> static bool aqlhook_on_complete(aqlhook_emitter *out, size_t position, F lambda)
{
    return aqlhook_::attach_lambda<aqlhook_::completion<false>>(out, position, std::move(lambda));
}

template <class F> static bool aqlhook_before_resume(aqlhook_emitter *out, size_t position, F lambda)
{
    return aqlhook_::attach_lambda<aqlhook_::completion<true>>(out, position, std::move(lambda));
}

template <class F> static bool aqlhook_add_gate(aqlhook_emitter *out, size_t position, F lambda)
{
    return aqlhook_::attach_lambda<aqlhook_::gate>(out, position, std::move(lambda));
}

#define AQLHOOK_EXPORT_(complete, ...)                                                                     \
    extern "C" __attribute__((visibility("default"))) const aqlhook_plugin *aqlhook_negotiate(uint32_t);   \
    _Pragma("GCC diagnostic push") _Pragma("GCC diagnostic ignored \"-Wmissing-field-initializers\"")      \
    const aqlhook_plugin *aqlhook_negotiate(uint32_t)                                                      \
    {                                                                                                      \
        __extension__ const aqlhook_plugin aqlhook_fields_ = AQLHOOK_FIELDS_(__VA_ARGS__);                 \
        static const aqlhook_plugin aqlhook_exported_ = aqlhook_::guard_plugin(complete(aqlhook_fields_)); \
        return &aqlhook_exported_;                                                                         \
    }                                                                                                      \
    _Pragma("GCC diagnostic pop") static_assert(true, "")

#define AQLHOOK_EXPORT(...) AQLHOOK_EXPORT_(, __VA_ARGS__)

/* Exports a class that derives from `aqlhook::plugin`. The fields after it describe the plugin. */
#define AQLHOOK_EXPORT_CLASS(type, ...) AQLHOOK_EXPORT_(aqlhook_::bind_class_members<type>, __VA_ARGS__)

#endif /* __cplusplus */
#endif /* AQLHOOK_H */
