//! The agents that the simulator reports to plugins.

use std::ffi::c_char;
use std::sync::LazyLock;

use crate::abi::RawAgent;

pub(super) static DEFAULT_AGENTS: LazyLock<Vec<RawAgent>> = LazyLock::new(|| {
    build_raw_agents(&[1, 2].map(|node| AgentOptions { node, ..AgentOptions::default() }))
});

/// The values that the methods of [`Agent`](crate::Agent) return for one simulated GPU.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each field is described with its method")]
pub struct AgentOptions {
    pub node: u32,
    pub name: String,
    pub product: String,
    pub compute_units: u32,
    pub wavefront_size: u32,
    pub max_workgroup_size: u32,
    pub max_group_segment_size: u32,
}

impl Default for AgentOptions {
    fn default() -> Self {
        Self {
            node: 1,
            name: "gfx90a".into(),
            product: "aqlhook simulator".into(),
            compute_units: 104,
            wavefront_size: 64,
            max_workgroup_size: 1024,
            max_group_segment_size: 64 << 10,
        }
    }
}

pub(super) fn build_raw_agents(agents: &[AgentOptions]) -> Vec<RawAgent> {
    let to_c_array = |text: &str| {
        let truncated = &text.as_bytes()[..text.floor_char_boundary(63)];
        std::array::from_fn(|index| truncated.get(index).map_or(0, |&byte| byte as c_char))
    };
    let build_agent = |(index, agent): (u32, &AgentOptions)| RawAgent {
        size: size_of::<RawAgent>(),
        index,
        node: agent.node,
        handle: u64::from(index) + 1,
        name: to_c_array(&agent.name),
        product: to_c_array(&agent.product),
        compute_units: agent.compute_units,
        wavefront_size: agent.wavefront_size,
        max_workgroup_size: agent.max_workgroup_size,
        max_group_segment_size: agent.max_group_segment_size,
    };
    (0..).zip(agents).map(build_agent).collect()
}
