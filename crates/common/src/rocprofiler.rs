//! The variables that let aqlhook and rocprofiler-sdk share a process.

/// Unless this variable is 1, ROCr loads no tool library once rocprofiler-sdk has its API table.
pub const V1_TOOLS_VARIABLE: &str = "HSA_TOOLS_ROCPROFILER_V1_TOOLS";

/// Unless this variable is 0, rocprofiler-sdk hooks hardware doorbells and creates no intercept
/// queue, so it receives no packet of a shadow queue.
pub const QUEUE_INTERPOSITION_VARIABLE: &str = "ROCPROFILER_QUEUE_INTERPOSITION";
