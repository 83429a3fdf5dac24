//! The hidden arguments that can be computed from a dispatch.

use crate::aql::Launch;

#[derive(Clone, Copy)]
pub enum HiddenArgument {
    /// Whole workgroups along an axis.
    BlockCount(usize),
    GroupSize(usize),
    /// Work-items in the partial workgroup at the end of an axis.
    Remainder(usize),
    GridDimensions,
    DynamicLdsSize,
    QueuePointer,
    Zero,
}

impl HiddenArgument {
    /// `None` for what only the runtime can provide.
    pub fn from_value_kind(value_kind: &str) -> Option<Self> {
        let kind = value_kind.strip_prefix("hidden_")?;
        let strip_axis = |(axis, suffix)| Some((kind.strip_suffix(suffix)?, axis));
        Some(
            match ["_x", "_y", "_z"]
                .into_iter()
                .enumerate()
                .find_map(strip_axis)
                .unwrap_or((kind, 0))
            {
                ("block_count", axis) => Self::BlockCount(axis),
                ("group_size", axis) => Self::GroupSize(axis),
                ("remainder", axis) => Self::Remainder(axis),
                ("grid_dims", _) => Self::GridDimensions,
                ("dynamic_lds_size", _) => Self::DynamicLdsSize,
                ("queue_ptr", _) => Self::QueuePointer,
                // A packet has no offset, and HIP never has one.
                ("global_offset" | "none", _) => Self::Zero,
                _ => return None,
            },
        )
    }

    #[inline]
    pub fn compute_value(self, launch: &Launch, dynamic_lds_size: u32, queue: u64) -> u64 {
        let get_group_size = |axis: usize| u64::from(launch.workgroup_size()[axis].max(1));
        match self {
            Self::BlockCount(axis) => launch.grid_size()[axis] / get_group_size(axis),
            Self::GroupSize(axis) => get_group_size(axis),
            Self::Remainder(axis) => launch.grid_size()[axis] % get_group_size(axis),
            Self::GridDimensions => launch.dimensions().into(),
            Self::DynamicLdsSize => dynamic_lds_size.into(),
            Self::QueuePointer => queue,
            Self::Zero => 0,
        }
    }
}
