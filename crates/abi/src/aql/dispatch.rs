//! The three dispatch packets.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::{Header, PacketType, Signal, VendorFormat};

/// `hsa_kernel_dispatch_packet_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct KernelDispatch {
    /// Of type [`PacketType::KERNEL_DISPATCH`].
    pub header: Header,
    /// The low two bits hold the number of dimensions.
    pub setup: u16,
    /// Work-items in a workgroup.
    pub workgroup_size: [u16; 3],
    /// Must be zero.
    pub reserved0: u16,
    /// Work-items in the grid.
    pub grid_size: [u32; 3],
    /// Scratch bytes for each work-item.
    pub private_segment_size: u32,
    /// LDS bytes for each workgroup.
    pub group_segment_size: u32,
    /// The address of the kernel's descriptor.
    pub kernel_object: u64,
    /// The address of the kernel's arguments.
    pub kernarg_address: u64,
    /// HSA requires zero; HIP stores a correlation id here.
    pub reserved2: u64,
    /// Decremented when the kernel has finished.
    pub completion_signal: Signal,
}

impl KernelDispatch {
    /// A launch of one work-item, with no arguments, no barrier bit and no fences. Without an
    /// acquire fence, a real GPU may read stale arguments and data.
    pub fn new(kernel_object: u64) -> Self {
        Self {
            header: Header::of(PacketType::KERNEL_DISPATCH),
            setup: 1,
            workgroup_size: [1; 3],
            grid_size: [1; 3],
            kernel_object,
            ..Self::new_zeroed()
        }
    }
}

/// AMD's dispatch for GPUs that group workgroups into clusters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ExtendedDispatch {
    /// Of type [`PacketType::VENDOR_SPECIFIC`].
    pub header: Header,
    /// [`VendorFormat::EXTENDED_DISPATCH`].
    pub format: VendorFormat,
    /// The low two bits hold the number of dimensions.
    pub setup: u8,
    /// Work-items in a workgroup.
    pub workgroup_size: [u16; 3],
    /// Must be zero.
    pub reserved0: u16,
    /// Clusters in the grid's first dimension.
    pub cluster_count_x: u32,
    /// Clusters in the grid's second dimension.
    pub cluster_count_y: u16,
    /// Clusters in the grid's third dimension.
    pub cluster_count_z: u16,
    /// Workgroups in a cluster.
    pub cluster_size: [u8; 3],
    /// A hint for the scheduler.
    pub performance_hint: u8,
    /// Scratch bytes for each work-item.
    pub private_segment_size: u32,
    /// LDS bytes for each workgroup.
    pub group_segment_size: u32,
    /// The address of the kernel's descriptor.
    pub kernel_object: u64,
    /// The address of the kernel's arguments.
    pub kernarg_address: u64,
    /// The kernel starts once this signal is 0.
    pub dependency_signal: Signal,
    /// Decremented when the kernel has finished.
    pub completion_signal: Signal,
}

impl ExtendedDispatch {
    /// A launch of one work-item, with no arguments.
    pub fn new(kernel_object: u64) -> Self {
        Self {
            format: VendorFormat::EXTENDED_DISPATCH,
            setup: 1,
            workgroup_size: [1; 3],
            cluster_count_x: 1,
            cluster_count_y: 1,
            cluster_count_z: 1,
            cluster_size: [1; 3],
            kernel_object,
            ..Self::new_zeroed()
        }
    }

    /// Work-items in the grid.
    pub fn grid_size(&self) -> [u64; 3] {
        let clusters: [u64; 3] =
            [self.cluster_count_x.into(), self.cluster_count_y.into(), self.cluster_count_z.into()];
        std::array::from_fn(|axis| {
            clusters[axis]
                * u64::from(self.cluster_size[axis])
                * u64::from(self.workgroup_size[axis])
        })
    }
}

/// `hsa_agent_dispatch_packet_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct AgentDispatch {
    /// Of type [`PacketType::AGENT_DISPATCH`].
    pub header: Header,
    /// The agent-defined number of the function to call.
    pub function: u16,
    /// Must be zero.
    pub reserved0: u32,
    /// The address at which the result is stored.
    pub return_address: u64,
    /// The function's arguments.
    pub arguments: [u64; 4],
    /// Must be zero.
    pub reserved2: u64,
    /// Decremented when the function has returned.
    pub completion_signal: Signal,
}

impl AgentDispatch {
    /// A call with all arguments zero.
    pub fn new(function: u16) -> Self {
        Self { header: Header::of(PacketType::AGENT_DISPATCH), function, ..Self::new_zeroed() }
    }
}
