//! Queries ROCr for its GPU agents and their properties.

use std::ffi::c_void;

use aqlhook::abi::RawAgent;
use aqlhook::hsa::MemoryPool;

use crate::api::collect_handles;
use crate::api::entries::{
    AGENT_GET_INFO, ITERATE_AGENTS, ITERATE_POOLS, ITERATE_REGIONS, POOL_GET_INFO, REGION_GET_INFO,
};
use crate::api::types::*;

pub(super) struct GpuAgent {
    pub raw: RawAgent,
    /// Fine-grained host memory that the GPU can access.
    pub kernarg_region: Region,
}

pub(super) fn enumerate_gpus() -> Vec<GpuAgent> {
    // SAFETY: `collect_handles` passes a matching callback and data.
    let agents: Vec<Agent> =
        collect_handles(|visit, data| unsafe { ITERATE_AGENTS.next()(Some(visit), data) });
    // SAFETY: `AGENT_INFO_DEVICE` is a `u32`.
    let gpus = agents.into_iter().filter(
        |&agent| unsafe { get_agent_info::<u32>(agent, AGENT_INFO_DEVICE) } == DEVICE_TYPE_GPU,
    );
    gpus.zip(0..).map(|(agent, index)| query_gpu(agent, index)).collect()
}

fn query_gpu(agent: Agent, index: u32) -> GpuAgent {
    // SAFETY: each attribute has the type of the field that it is read into.
    let raw = unsafe {
        RawAgent {
            size: size_of::<RawAgent>(),
            index,
            node: get_agent_info(agent, AGENT_INFO_NODE),
            handle: agent.0,
            name: get_agent_info(agent, AGENT_INFO_NAME),
            product: get_agent_info(agent, AGENT_INFO_PRODUCT_NAME),
            compute_units: get_agent_info(agent, AGENT_INFO_COMPUTE_UNIT_COUNT),
            wavefront_size: get_agent_info(agent, AGENT_INFO_WAVEFRONT_SIZE),
            max_workgroup_size: get_agent_info(agent, AGENT_INFO_WORKGROUP_MAX_SIZE),
            max_group_segment_size: get_lds_size(agent) as u32,
        }
    };
    // ROCr rejects the null region when it is used.
    GpuAgent { raw, kernarg_region: find_kernarg_region(agent).unwrap_or(Region(0)) }
}

/// Queries the memory pools: before ROCm 7.0, only the first GPU lists its own memory as regions.
fn get_lds_size(agent: Agent) -> usize {
    // SAFETY: `collect_handles` passes a matching callback and data. The segment attribute is a
    // `u32`, and the size a `usize`.
    unsafe {
        collect_handles(|visit, data| ITERATE_POOLS.next()(agent, Some(visit), data))
            .into_iter()
            .find(|&pool| get_pool_info::<u32>(pool, POOL_INFO_SEGMENT) == POOL_SEGMENT_GROUP)
            .map_or(0, |pool| get_pool_info(pool, POOL_INFO_SIZE))
    }
}

/// Every GPU lists the host's memory as regions, and its own pools do not include that memory.
fn find_kernarg_region(agent: Agent) -> Option<Region> {
    // SAFETY: `collect_handles` passes a matching callback and data. Both attributes are `u32`s.
    unsafe {
        let regions =
            collect_handles(|visit, data| ITERATE_REGIONS.next()(agent, Some(visit), data));
        regions.into_iter().find(|&region| {
            get_region_info::<u32>(region, REGION_INFO_SEGMENT) == REGION_SEGMENT_GLOBAL
                && get_region_info::<u32>(region, REGION_INFO_GLOBAL_FLAGS) & REGION_FLAG_KERNARG
                    != 0
        })
    }
}

/// Returns zero if ROCr does not support the attribute.
fn query_attribute<T: zerocopy::FromZeros>(get_info: impl FnOnce(*mut c_void) -> Status) -> T {
    let mut value = T::new_zeroed();
    let _ = get_info((&raw mut value).cast());
    value
}

/// # Safety
/// `attribute` has the type `T`.
unsafe fn get_agent_info<T: zerocopy::FromZeros>(agent: Agent, attribute: u32) -> T {
    // SAFETY: `value` points to a `T`, which is the type that ROCr writes for `attribute`.
    query_attribute(|value| unsafe { AGENT_GET_INFO.next()(agent, attribute, value) })
}

/// # Safety
/// `attribute` has the type `T`.
unsafe fn get_region_info<T: zerocopy::FromZeros>(region: Region, attribute: u32) -> T {
    // SAFETY: `value` points to a `T`, which is the type that ROCr writes for `attribute`.
    query_attribute(|value| unsafe { REGION_GET_INFO.next()(region, attribute, value) })
}

/// # Safety
/// `attribute` has the type `T`.
unsafe fn get_pool_info<T: zerocopy::FromZeros>(pool: MemoryPool, attribute: u32) -> T {
    // SAFETY: `value` points to a `T`, which is the type that ROCr writes for `attribute`.
    query_attribute(|value| unsafe { POOL_GET_INFO.next()(pool, attribute, value) })
}
